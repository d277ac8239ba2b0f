"""An entry that breaks a worker costs only itself. A fault of our own costs nothing."""

import json

import pytest

from support.data import COLOR, T
from support.rig import until
from tallybayes import SetupError, Timeout
from tallybayes.store import streams
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer


def failing(role, error, when):
    """A handler that raises, as a bug would, on the batches whose rows `when` picks out."""

    class Failing(role):
        def prepare(self, messages):
            rows = [m.rows[at] for m in messages for at in range(len(m.rows))]
            if when([row for row in rows if isinstance(row, list | dict)]):
                raise error("the row's own text")
            return super().prepare(messages)

    return Failing


def poisoned(rows):
    return "poison" in str(rows)


def test_an_exception_costs_only_its_row(rig, caplog):
    rig = rig(COLOR)
    rig.trainer, rig.predictor = (
        rig.worker(failing(role, RecursionError, poisoned)) for role in (Trainer, Predictor)
    )
    rig.learn(T[0], [T[1], ["poison", "A"], T[2]], T[3])
    rig.assert_holds(T)
    (letter,) = rig.letters
    assert (letter.kind, letter.row, letter.original) == ("internal", 1, '["poison", "A"]')
    assert [r["status"] for r in rig.ask([["poison"]] + [["red"]] * 20)[:2]] == ["error", "ok"]
    assert "RecursionError" in caplog.text
    assert "own text" not in caplog.text


@pytest.mark.parametrize(
    "rows",
    [[["poison", "A"]] * 7000, [{"color": "poison", "y": "A", "padding": "x" * 100_000}]],
    ids=["entry", "row"],
)
def test_a_large_poisonous_entry_can_be_replayed(real_rig, rows):
    rig = real_rig(COLOR)
    rig.send(rows)
    rig.drain(rig.worker(failing(Trainer, KeyError, poisoned)))
    assert [letter.cut for letter in rig.letters] == [True]
    assert streams.replay(rig.store) == (1, 0)
    rig.drain()
    rig.assert_holds(rows)


@pytest.mark.parametrize(
    ("error", "when"),
    [(MemoryError, bool), (KeyError, bool), (MemoryError, lambda rows: len(rows) > 100)],
    ids=["no memory", "a bug", "little memory"],
)
def test_our_own_fault_pauses_the_model_and_loses_nothing(real_rig, caplog, error, when):
    rig, broken = real_rig(COLOR), True
    rig.trainer = rig.worker(failing(Trainer, error, lambda rows: broken and when(rows)))
    rig.send(T * 100, T * 100)
    for _ in range(10):  # more often than it takes to be suspected of killing workers
        assert not rig.trainer.step()
    assert rig.status["paused"]["trainer"].startswith(error.__name__)
    assert [rig.status[key] for key in ("pending", "dead", "events")] == [2, 0, 0]
    assert f"the trainer of {rig.model} is paused" in caplog.text

    broken = False
    until(lambda: not rig.trainer.step() and not rig.status["paused"])
    rig.assert_holds(T * 200)


def test_a_paused_predictor_leaves_its_requests_for_later(rig):
    rig = rig(COLOR)
    rig.add("requests", _reply="r", _json='["red"]')
    rig.worker(failing(Predictor, MemoryError, bool)).step()
    assert (list(rig.status["paused"]), rig.call("EXISTS", "reply:r")) == (["predictor"], 0)
    rig.drain(rig.worker(Predictor, reclaim_after=0.001))
    assert json.loads(rig.call("LPOP", "reply:r"))["status"] == "untrained"


def test_a_client_that_waits_is_told_of_the_pause(real_rig):
    rig = real_rig(COLOR)
    rig.client.learn_many(T)
    rig.worker(failing(Trainer, MemoryError, bool)).step()
    with pytest.raises(Timeout, match="its trainer has paused it: MemoryError"):
        rig.client.wait(timeout=0.01)


def test_status_gives_the_pause_when_damage_hides_the_rest(real_rig):
    rig = real_rig(COLOR)
    rig.call("RPUSH", "checkpoint", "x")
    rig.send(T)
    rig.worker(Trainer, models=[rig.model, "another"]).step()  # alone, it would exit
    with pytest.raises(SetupError, match=r"its trainer has paused it: .*WRONGTYPE"):
        _ = rig.status


def test_a_fault_on_every_entry_pauses_the_model(real_rig):
    rig = real_rig(COLOR, {"most_poisonous": 3})
    rig.send(*[["poison", "A"]] * 10)
    trainer = rig.worker(failing(Trainer, KeyError, poisoned))
    until(lambda: not trainer.step() and rig.status["paused"])
    assert (rig.status["dead"], rig.status["pending"] + rig.status["unread"]) == (3, 7)


def test_an_entry_that_kills_workers_is_set_aside_after_three_tries_alone(rig):
    rig, deaths = rig(COLOR, reclaim_after=0.001), 0
    rig.send(*T[:2], ["poison", "A"], *T[2:])
    while not rig.status["dead"]:
        try:
            rig.drain(rig.worker(failing(Trainer, SystemExit, poisoned)))
        except SystemExit:
            deaths += 1
    rig.assert_holds(T)
    assert (deaths, rig.letters[0].reason) == (6, "3 workers died on this entry")
    assert not rig.call("EXISTS", "tries")
