"""An import loses nothing: not the live model if it fails, nor the ids that await a label."""

import gzip
import subprocess

import pytest

from support.data import COLOR, T
from support.mishaps import intercepted
from support.processes import COMMAND
from support.repairs import kept_rows, undo
from support.rig import Rig, as_spec, entry_at
from support.topologies import admin
from tallybayes import Model, SetupError
from tallybayes.repair.classes import Rename
from tallybayes.snapshot import export
from tallybayes.store import transfer
from tallybayes.store.connection import Script
from tallybayes.store.database import Database, Store

WITH_IDS = COLOR | {"id_field": "id"}


def through_a_file(rig, path):
    export.write(transfer.copy_out(rig.store), path)
    return export.read(path)


@pytest.mark.parametrize("name", ["m.json", "m.json.gz"])
def test_an_export_carries_the_history_aliases_and_deferred_labels(rig, tmp_path, name):
    source, target = rig(WITH_IDS | {"history": "1h", "precision": 0.9}), rig()
    source.learn(T, {"id": 1, **T[3]})
    source.ask({"color": "red"})
    Rename(source.store, "A", "Alpha").run()
    source.add("requests", id=2, color="red", entry=(asked := entry_at(50)))
    source.add("events", id=2, y="A", entry=entry_at(60))
    source.drain()
    transfer.copy_in(target.store, through_a_file(source, tmp_path / name), replace=False)

    keys = ["aliases", "history_rows", "history_since", "deferred", "coverage"]
    assert [target.status[key] for key in keys] == [source.status[key] for key in keys]
    assert (target.status["deferred"], kept_rows(target)) == (1, kept_rows(source))
    target.add("requests", id=2, color="red", entry=asked)
    target.drain(target.predictor)
    while target.status["deferred"]:
        target.trainer.step()
    assert undo(target, 1).taken_back == {"Alpha": 4, "B": 2}


def test_a_history_that_is_cut_short_changes_nothing(real_rig, tmp_path):
    rig, path = real_rig(COLOR | {"history": "1h"}), tmp_path / "m.json"
    rig.learn(T)
    through_a_file(rig, path)
    rig.learn(T)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(SetupError, match="not a whole tallybayes export"):
        transfer.copy_in(rig.store, export.read(path), replace=True)
    rig.assert_holds(T * 2)


def test_ids_served_since_the_export_still_take_their_labels(rig):
    rig = rig(WITH_IDS)
    rig.learn(T)
    backup = transfer.copy_out(rig.store)
    rig.ask([{"id": "open", "color": "green"}, {"id": "labelled", "color": "grey"}])
    rig.learn({"id": "labelled", "y": "A"})
    rig.add("requests", id="waiting", color="pink", entry=entry_at(50))
    rig.add("events", id="waiting", y="B", entry=entry_at(60))
    rig.drain()
    kept = transfer.copy_in(rig.store, backup, replace=True)
    assert (kept.ids, kept.deferred) == ({"open", "labelled"}, 1)
    rig.drain(rig.predictor)
    rig.learn({"id": "open", "y": "B"}, {"id": "labelled", "y": "B"})
    while rig.status["deferred"]:
        rig.trainer.step()
    rig.assert_holds([*T, *({"color": color, "y": "B"} for color in ("green", "grey", "pink"))])


def forget(rig, *ids):
    for id in ids:
        rig.client.forget(id)
    rig.drain()


@pytest.mark.parametrize("settings", [{}, {"history": "1h"}, {"adaptive": True}], ids=str)
def test_forgets_outlive_any_number_of_restores(real_rig, cli, tmp_path, settings):
    rig = real_rig(WITH_IDS | settings)
    rig.learn(T, *({"id": id, "color": "secret", "y": "C"} for id in ("gone", "again")))
    rig.ask({"id": "open", "color": "secret"})
    through_a_file(rig, tmp_path / "m.json")
    forget(rig, "gone", "again", "open")
    rig.learn({"id": "again", **T[0]})
    for _ in range(2):
        done = cli("import", rig.model, tmp_path / "m.json", "--replace", "--redis", rig.url)
        assert "left out 3 ids that have been forgotten since" in done.out
        rig.assert_holds(T)
        assert "secret" not in str([rig.call("HVALS", k) for k in ("learned", "served", "history")])
    assert rig.status["history_rows"] == (4 if "history" in settings else None)
    forget(rig, "gone")
    assert rig.letters == []


def test_a_forget_that_only_the_history_still_knows_is_kept(real_rig):
    rig = real_rig(WITH_IDS | {"history": "1h", "max_ids": 1})
    rig.learn({"id": 1, "color": "secret", "y": "C"}, {"id": 2, **T[0]})
    backup = transfer.copy_out(rig.store)
    forget(rig, 1)
    rig.learn({"id": 3, **T[3]})
    assert transfer.copy_in(rig.store, backup, replace=True).forgotten == 1
    rig.assert_holds([T[0]])
    assert kept_rows(rig) == [{"id": "2", **T[0]}]


def test_a_row_that_was_learned_after_its_forget_is_restored(real_rig):
    rig = real_rig(WITH_IDS | {"history": "1h"})
    rig.learn({"id": 1, **T[0]})
    forget(rig, 1)
    rig.learn({"id": 1, **T[3]})
    transfer.copy_in(rig.store, transfer.copy_out(rig.store), replace=True)
    rig.assert_holds([T[3]])


def test_under_another_spec_features_match_by_name(real_rig, cli, tmp_path):
    live = {"color": "categorical", "size": "gaussian", "note": "text"}
    other = {"size": "categorical", "new": "text", "color": "categorical"}
    rig = real_rig(WITH_IDS | {"features": live})
    rig.ask([{"id": 1, "color": "red", "size": 3, "note": "hi"}, {"id": 2, "note": "bye"}])
    rig.spec = as_spec(WITH_IDS | {"features": other})
    Model(rig.spec).save(tmp_path / "m.json")
    done = cli("import", rig.model, tmp_path / "m.json", "--replace", "--json", "--redis", rig.url)
    assert (done.json["kept_ids"], done.json["lost_ids"]) == (1, 1)
    assert "lose their values of note" in done.err
    rig.learn({"id": 1, "y": "A"})
    rig.assert_holds([T[0] | {"size": 3}])


def test_a_staged_key_that_was_evicted_is_noticed(real_rig):
    rig = real_rig(COLOR)
    rig.learn(rows := [{"color": n, "y": "A"} for n in range(6000)])
    backup, evicted = transfer.copy_out(rig.store), []
    rig.learn(T)

    def exchange(send, commands):
        replies = send(commands)
        name, key, *_ = commands[0]
        if name == "HSET" and key.endswith(":checkpoint") and not evicted:
            evicted.append(rig.store.link.call("UNLINK", key))
        return replies

    store = Store(Database(rig.url, transport=intercepted(exchange)), rig.model)
    with pytest.raises(SetupError, match="dropped part of the new copy"):
        transfer.copy_in(store, backup, replace=True)
    rig.assert_holds([*rows, *T])


def test_whichever_command_is_refused_the_live_model_stays(start_redis):
    server = start_redis()
    rig, commands = Rig(server.url, "m", WITH_IDS), Script("install").commands
    backup = transfer.copy_out(rig.store)
    rig.learn(T)
    assert "RENAME" in commands
    for command in commands:
        rule = "reset", "on", ">p", "~*", "+@all", "-" + command.replace(" ", "|")
        admin(server).execute_command("ACL", "SETUSER", "u", *rule)
        store = Store.open(server.url.replace("//", "//u:p@"), "m")
        with pytest.raises(SetupError, match=f"(?i){command.split()[0]}"):
            transfer.copy_in(store, backup, replace=True)
        store.database.close()
        rig.assert_holds(T)


def test_a_server_without_time_in_scripts_is_told_so(start_redis):
    rig = Rig(start_redis("--rename-command", "TIME", "").url, "m", COLOR)
    with pytest.raises(SetupError, match="the command was TIME"):
        _ = rig.status


@pytest.mark.faults
@pytest.mark.parametrize(
    ("filler", "blocks"),
    [(b" ", 192), (b"a", 192), (b'"a":1,', 192), (b"1,", 192), (b"[],", 6), (b"{},", 6)],
)
def test_a_small_file_that_would_take_gigabytes_is_refused(real_url, tmp_path, filler, blocks):
    block = gzip.compress(filler * (2**24 // len(filler)))
    (path := tmp_path / "m.json.gz").write_bytes(gzip.compress(b'{"tallybayes":[') + block * blocks)
    capped = ["bash", "-c", 'ulimit -v 1000000 -t 10; exec "$@"', "-", *COMMAND]
    done = subprocess.run(
        [*capped, "import", "m", path, "--redis", real_url], capture_output=True, text=True
    )
    assert done.stderr.startswith(f"error: {path} is not a whole tallybayes export")
