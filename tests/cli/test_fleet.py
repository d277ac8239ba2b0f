"""Patterns, --set and --counts-only."""

import io
import json

import pytest

from support.data import COLOR, MIXED, T, mixed_rows
from support.rig import Rig, assert_same_counters
from support.topologies import start_cluster
from tallybayes import Model
from tallybayes.snapshot import export
from tallybayes.store.database import read_meta

KEPT = COLOR | {"history": "1h", "id_field": "id"}
ROWS = [row | {"id": n} for n, row in enumerate(T)]


@pytest.fixture(params=["server", pytest.param("cluster", marks=pytest.mark.faults)])
def fleet(request, start_redis, cli, monkeypatch):
    """Three tenants, of which the second keeps no rows, and one other model."""
    url = start_cluster(start_redis)[0] if request.param == "cluster" else start_redis().url
    specs = {"t-1": KEPT, "t-2": COLOR, "t-3": KEPT, "other": KEPT}
    rigs = [Rig(url, name, spec) for name, spec in specs.items()]
    for rig in rigs:
        rig.learn(ROWS)

    def run(command, *arguments, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return cli(command, "t-*", *arguments, "--redis", url)

    yield rigs, run
    for rig in rigs:
        rig.disconnect()


def setting(rigs, name):
    return [getattr(read_meta(rig.store).spec, name) for rig in rigs]


def test_an_update_shows_the_changes_and_asks_once(fleet):
    rigs, run = fleet
    change = "update", "--set", "alpha=2", "--set", "history="
    refused = run(*change)
    assert "pass --yes" in refused.error
    assert "t-1, t-2, t-3  alpha: 1.0 -> 2.0" in refused.out
    assert "t-1, t-3       the history is deleted" in refused.out
    assert setting(rigs, "history") == ["1h", None, "1h", "1h"]
    assert run(*change, typed="y\n").code == 0
    assert (setting(rigs, "alpha"), setting(rigs, "history")) == ([2, 2, 2, 1], [None] * 3 + ["1h"])
    assert run(*change).out.count("nothing differs") == 3


def test_a_rebuild_goes_on_past_a_failure_and_then_does_only_the_rest(fleet, cli):
    rigs, run = fleet
    change = "rebuild", "--set", "features.color=text", "--yes"
    done = run(*change)
    assert (done.code, done.error) == (1, "error: 1 of 3 models failed")
    assert "failed: the model t-2 keeps no history" in done.out
    assert [f["color"].kind for f in setting(rigs, "features")] == ["text", "categorical"] * 2
    revision = rigs[0].call("HGET", "meta", "revision")
    assert cli("update", "t-2", "--set", "history=1h", "--redis", rigs[0].url).code == 0
    again = run(*change, "--partial", "--json")
    assert (again.code, again.json["t-1"]["changes"], again.json["t-2"]["events"]) == (0, [], 0)
    assert rigs[0].call("HGET", "meta", "revision") == revision


def test_forget_and_export(fleet, cli, tmp_path):
    rigs, run = fleet
    assert "pass --yes" in run("forget", "--where", "y=B").error
    done = run("forget", "--where", "y=B", "--yes", "--json")
    reports = json.loads(done.out)
    assert (done.code, reports["t-3"]["erased"]["ids"]) == (1, 1)
    assert "keeps no field" in reports["t-2"]["error"]
    assert run("forget", "0", "--yes").out.count("erased ids (1)") == 2
    assert [rig.status["events"] for rig in rigs] == [2, 4, 2, 4]
    assert run("export", tmp_path / "all", "--yes").code == 0
    copies = {path.name: export.read(path).events for path in (tmp_path / "all").iterdir()}
    assert copies == {"t-1.json": 2, "t-2.json": 4, "t-3.json": 2}
    assert "no model matches" in cli("export", "x*", tmp_path, "--redis", rigs[0].url).error


def test_set_reads_toml_or_text(real_rig, cli):
    rig = real_rig({"features": {"a.b": "categorical", "n": {"kind": "binned", "edges": [1]}}})

    def update(*settings):
        return cli("update", rig.model, *(f"--set={s}" for s in settings), "--redis", rig.url)

    assert update("positive=1 #2", "threshold=0.5", 'classes=["1 #2", "x=y"]').code == 0
    assert update("features.a.b.enabled=false", 'features."n.x"=text').code == 0
    spec = read_meta(rig.store).spec
    assert (spec.classes, list(spec.enabled)) == (("1 #2", "x=y"), ["n", "n.x"])
    assert "did you mean history?" in update("histroy=").error
    assert "needs a recount" in update("features.n.bins=3").error
    assert "KEY=VALUE" in update("alpha").error
    assert "either --spec FILE or --set" in update().error


@pytest.mark.parametrize("settings", [{}, {"adaptive": True}, {"precision": 0.6}], ids=str)
def test_counts_only_holds_no_row_and_still_answers(real_rig, cli, tmp_path, settings):
    rig, target = real_rig(MIXED.but(id_field="id", history="1h", **settings)), real_rig()
    rig.learn(rows := [row | {"id": f"secret{n}"} for n, row in enumerate(mixed_rows(150))])
    rig.ask(rows[0] | {"id": "secret"})
    done = cli(
        "export", rig.model, path := tmp_path / "m.json", "--counts-only", "--redis", rig.url
    )
    assert "words and categories still show" in done.err
    parts = {name: part for name, part in json.loads(path.read_text()).items() if part}
    assert {*parts} == {
        "tallybayes",
        "spec",
        "classes",
        "names",
        "checkpoint",
        "segments",
        "memory",
    }
    assert {*parts["memory"]} <= {"weights", "blend", "checks"}

    assert cli("import", target.model, path, "--redis", rig.url).code == 0
    assert_same_counters(target.stored, rig.stored)
    assert target.status["cutoff"] == rig.status["cutoff"]
    answer = target.ask(rows[1])["probabilities"]
    assert Model.load(path).predict_proba_one(rows[1]) == pytest.approx(answer)
    if "adaptive" not in settings:
        assert answer == rig.ask(rows[1])["probabilities"]
    target.learn(rows)
    assert (target.status["events"], target.status["history_complete"]) == (300, False)


def test_a_child_gets_its_parent_by_set_and_forgets_exactly(real_rig, cli, tmp_path):
    parent, child, alike = real_rig(COLOR), real_rig(KEPT), real_rig(KEPT)
    parent.learn(T)
    where = "--redis", parent.url
    for rig in child, alike:
        assert cli("update", rig.model, "--set", f"parent={parent.model}", *where).code == 0
    others = [row | {"color": "red"} for row in ROWS]
    child.learn([*others, {"id": "x", "color": "blue", "y": "B"}, {"color": "blue", "y": "A"}])
    alike.learn(others)
    assert cli("forget", child.model, "--where", "color=blue", "--yes", *where).code == 0
    assert_same_counters(child.stored, alike.stored)
    assert cli("export", child.model, tmp_path / "m.json", "--counts-only", *where).code == 0
    assert cli("import", alike.model, tmp_path / "m.json", "--replace", *where).code == 0
    assert alike.ask({"color": "blue"}) == child.ask({"color": "blue"})
    for rig in child, alike:
        assert cli("update", rig.model, "--set", "parent=", *where).code == 0
