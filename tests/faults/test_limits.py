"""Input within the limits needs bounded memory, and input past them is refused quickly."""

import json
import sys
from pathlib import Path

import pytest
import redis

from support.data import COLOR, T
from support.processes import COMMAND
from support.rig import Rig, until
from tallybayes import Unavailable

pytestmark = [pytest.mark.faults, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

TEXT = {"features": {"note": {"kind": "text", "model": "multinomial", "ngrams": 5}}}


@pytest.fixture
def capped(spawn):
    """Starts a worker that may use a gigabyte, and that many seconds of CPU time."""

    def start(rig, command, seconds):
        shell = ["sh", "-c", f'ulimit -v 1000000; ulimit -t {seconds}; exec "$@"', "sh", *COMMAND]
        worker = spawn(command, rig.model, "--redis", rig.url, program=shell, MALLOC_ARENA_MAX="1")
        return worker.await_log("is ready")

    return start


def peak_megabytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


@pytest.mark.parametrize("trainers", [1, 2])
def test_large_entries_behind_small_ones_are_read_a_few_at_a_time(start_redis, capped, trainers):
    rig = Rig(start_redis().url, "m", COLOR)
    rig.send(*T * 7500)
    for _ in range(300):
        rig.send({**T[0], "padding": "x" * 10**6})
    with redis.Redis.from_url(rig.url) as server:
        before = server.info()["used_memory_peak"]
        workers = [capped(rig, "trainer", 30) for _ in range(trainers)]
        until(lambda: rig.status["events"] == 30_300, 120)
        assert server.info()["used_memory_peak"] - before < 50 * 10**6
    assert max(map(peak_megabytes, workers)) < 200


def test_an_entry_of_two_million_counters_is_learned_in_bounded_memory(real_rig, capped):
    rig = real_rig({"features": {"note": TEXT["features"]["note"] | {"max_values": 100_000}}})
    trainer = capped(rig, "trainer", 60)
    rig.send([[" ".join(f"w{row}x{n}" for n in range(390)), row % 100] for row in range(1000)])
    until(lambda: rig.status["events"] == 1000, 120)
    assert peak_megabytes(trainer) < 200


def test_explanations_take_little_more_memory_than_their_reply(real_rig, capped):
    rig = real_rig({"features": {"note": {"kind": "text", "model": "multinomial"}}})
    rig.learn(
        *(
            [[f"w{n} a b c d e f g h i", n] for n in range(start, start + 100)]
            for start in range(0, 1000, 100)
        )
    )
    predictor = capped(rig, "predictor", 60)
    before = peak_megabytes(predictor)
    rig.add("requests", _reply="r", _explain=1, _json=json.dumps([["w1 a b c d e f g h i"]] * 300))
    reply = until(lambda: rig.call("LPOP", "reply:r"), 120)
    assert [len(answer["explanation"]["score"]) for answer in json.loads(reply)] == [1000] * 300
    assert peak_megabytes(predictor) - before < 40 + 1.2 * len(reply) / 2**20


def test_a_full_redis_is_trimmed_at_once_so_that_answers_go_on(start_redis):
    rig = Rig(start_redis().url, "m", COLOR, retain=3600)
    rig.send(*[{**row, "padding": "x" * 4000} for row in T * 250])
    with redis.Redis.from_url(rig.url) as server:
        server.config_set("maxmemory", server.info()["used_memory"] - 2 * 10**6)
    with pytest.raises(Unavailable, match="OOM"):
        rig.client.predict(["red"])
    with rig.running():
        until(lambda: rig.client.predict(["red"]).events == 1000, 10)
