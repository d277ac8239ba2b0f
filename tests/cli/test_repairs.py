import io
import json

import pytest
from scipy.stats import binomtest

from support.data import COLOR, T, mixed_rows
from support.rig import as_spec
from tallybayes.store import catalog
from tallybayes_worker.evaluation.trial import mcnemar

KEPT = COLOR | {"history": "1h"}


@pytest.fixture
def model(real_rig, cli, monkeypatch):
    """Makes a model, and a way to run commands on it with something typed in."""

    def make(spec, rows):
        rig = real_rig(spec)
        rig.learn(rows)

        def run(command, *arguments, typed=""):
            monkeypatch.setattr("sys.stdin", io.StringIO(typed))
            return cli(command, rig.model, *arguments, "--redis", rig.url)

        return rig, run

    return make


@pytest.fixture
def spec_file(tmp_path):
    def write(spec):
        (path := tmp_path / "spec.toml").write_text(as_spec(spec).to_toml())
        return path

    return write


def test_a_change_shows_its_rows_and_needs_a_yes(model, spec_file):
    rig, run = model(KEPT, T)
    revision = rig.call("HGET", "meta", "head")
    for command in (
        ["undo", "--since", "1h"],
        ["rebuild", "--spec", spec_file(KEPT)],
        ["classes", "rename", "A", "B"],
        ["classes", "retire", "A"],
    ):
        assert run(*command).error == "error: nothing was changed; to go ahead, pass --yes"
        declined = run(*command, typed="n\n")
        assert declined.error == "error: nothing was changed"
        assert ["A", "3"] in [line.split() for line in declined.out.splitlines()]
    assert rig.call("HGET", "meta", "head") == revision
    assert run("classes", "retire", "A", "--json", typed="y\n").json["rows"] == {"A": 3}
    rig.assert_holds(T[3:])


def test_undo_prints_a_span_that_can_be_repeated(model):
    rig, run = model(KEPT, T)
    dry = run("undo", "--since", "90m", "--where", "y=B", "--dry-run", "--json").json
    assert (dry["rows"], dry["taken_back"], rig.status["events"]) == (1, {"B": 1}, 4)
    span = run("undo", "--since", "90m", "--yes").out.splitlines()[0].split()[-4:]
    rig.learn(T[0])
    assert run("undo", *span).out.endswith("there is nothing to undo\n")
    rig.assert_holds(T[:1])
    assert "FIELD=VALUE" in run("undo", "--since", "1h", "--where", "y").error


def test_the_history_can_be_published_again(model, tmp_path):
    spec = {"features": {"categorical": "categorical", "multinomial": "text"}, "history": "1h"}
    rows = [row for row in mixed_rows(30) if "categorical" in row]
    (_, run), (copy, run_copy) = model(spec, rows), model(spec, [])
    assert run("history", "-o", tmp_path / "rows.jsonl").err == f"wrote {len(rows)} rows\n"
    assert run_copy("publish", tmp_path / "rows.jsonl").code == 0
    copy.drain()
    copy.assert_holds(rows)


def test_the_history_of_a_span(model):
    rig, run = model(COLOR, T)
    assert "keeps no history" in run("history").error
    catalog.update(rig.store, as_spec(KEPT))
    rig.learn(T[0])
    rig.learn(T[3])
    whole = run("history", "--times")
    assert "lacks rows that were learned before" in whole.err
    time = json.loads(whole.out.splitlines()[1])["_time"]
    assert json.loads(run("history", "--since", time).out) == T[3]
    assert json.loads(run("history", "--until", time).out) == T[0]
    assert "it has 2 rows, and is whole since" in run("history", "--since", "1h").error


def test_compare_gives_what_evaluate_gives_for_each_spec(model, spec_file, cli, tmp_path):
    live = {"features": {"weak": "categorical"}, "history": "1h", "history_fields": ["strong"]}
    challenger = {"features": {"weak": "categorical", "strong": "categorical"}}
    rig, run = model(live, [{"weak": n % 3, "strong": n % 2, "y": "AB"[n % 2]} for n in range(90)])
    head = rig.call("HGET", "meta", "head")
    report = run("compare", "--spec", spec_file(challenger), "--json").json
    run("history", "-o", tmp_path / "rows.jsonl")
    for side, spec in ("live", live), ("challenger", challenger):
        alone = cli("evaluate", tmp_path / "rows.jsonl", "--spec", spec_file(spec), "--json").json
        assert report[side] | {"spec": ""} == alone | {"spec": ""}
    assert (report["better"], rig.call("HGET", "meta", "head")) == ("challenger", head)
    assert "that may be chance" in run("compare", "--spec", spec_file(live)).out


@pytest.mark.parametrize(("one", "other"), [(0, 1), (0, 6), (5, 5), (12, 3), (40_000, 40_700)])
def test_the_p_value_is_the_exact_one(one, other):
    assert mcnemar(one, other) == pytest.approx(binomtest(one, one + other).pvalue)


def test_classes_marks_a_typo_and_shows_text_as_text(model):
    labels = ["billing"] * 9 + ["biling", "[red]\x1b[2J"]
    _, run = model(COLOR, [{"color": "red", "y": label} for label in labels])
    found = run("classes", "--json").json["classes"]
    assert found["biling"] == {"count": 1, "precision": None, "recall": 0, "looks_like": "billing"}
    assert found["billing"]["looks_like"] is None
    shown = run("classes").out + run("classes", "retire", labels[-1], "--yes").out
    shown += run("status").out + run("classes").out
    assert "\x1b" not in shown
    assert shown.count(r"[red]\x1b[2J") == 5
    assert "rename OLD NEW" in run("classes", "rename", "biling").error


@pytest.mark.parametrize(("flags", "typed"), [([], "y\n"), (["--yes"], "")])
def test_update_asks_before_it_deletes_the_history(model, spec_file, flags, typed):
    rig, run = model(KEPT, T)
    refused = run("update", "--spec", spec_file(COLOR))
    assert "the history is deleted" in refused.err
    assert "pass --yes" in refused.error
    assert "nothing was changed" in run("update", "--spec", spec_file(COLOR), typed="n\n").error
    assert rig.status["history_rows"] == 4
    assert run("update", "--spec", spec_file(COLOR), *flags, typed=typed).code == 0
    assert not rig.call("EXISTS", "history")


def test_rebuild_says_what_it_would_delete_before_it_asks(model, spec_file):
    rig, run = model(KEPT, T)
    refused = run("rebuild", "--spec", spec_file(KEPT | {"max_history": 2}))
    assert "newest 2 rows are deleted" in refused.out
    assert "pass --yes" in refused.error
    assert rig.status["history_rows"] == 4
