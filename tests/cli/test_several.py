"""`publish` and `predict --file` with a list of models."""

import csv
import io
import json

import pytest

LINES = ["term,team,Urgency", "36 months,billing,high", "60 months,sales,", "61 months,,low"]


@pytest.fixture
def rigs(real_rig):
    """One column is a category to the first model, and a number to the second."""
    return (
        real_rig({"label": "team", "features": {"term": "categorical"}}),
        real_rig({"label": "urgency", "features": {"term": "gaussian"}}),
    )


@pytest.fixture
def run(cli, rigs, tmp_path):
    def command(name, lines, *flags):
        (path := tmp_path / "rows.csv").write_text("\n".join(lines))
        file = ["--file", path] if name == "predict" else [path]
        with rigs[0].running(), rigs[1].running():
            return cli(name, ",".join(r.model for r in rigs), *file, "--redis", rigs[0].url, *flags)

    return command


def test_each_model_learns_its_rows_and_gets_its_columns(run, rigs):
    team, urgency = (rig.model for rig in rigs)
    reports = run("publish", LINES, "--wait", "--json").json
    assert reports == {m: {"model": m, "sent": 2, "rejected": 0} for m in (team, urgency)}
    assert rigs[0].status["classes"] == {"billing": 1, "sales": 1}
    assert rigs[1].status["classes"] == {"high": 1, "low": 1}
    assert rigs[0].ask({"term": "36 months"})["ignored"] == []

    rows = list(csv.DictReader(io.StringIO(run("predict", LINES).out)))
    assert [row["term"] for row in rows] == ["36 months", "60 months", "61 months"]
    assert [row[f"{team}_label"] for row in rows[:2]] == ["billing", "sales"]
    assert [row[f"{urgency}_label"] for row in rows] == ["high", "low", "low"]
    bad = json.loads(run("predict", ["term", "soon"], "--json").out)
    assert (bad[f"{team}_status"], bad[f"{urgency}_status"]) == ("inconclusive", "error")


def test_a_row_with_no_label_is_rejected_once(run, rigs):
    result = run("publish", [*LINES, "12 months,,"], "--wait")
    assert result.error == f"error: {rigs[0].model}: 1 of 3 rows were rejected"
    assert "line 5: team: the label is missing" in result.err


def test_a_run_that_is_cut_short_goes_on_from_each_models_place(run, rigs):
    lines = [LINES[0], *[*LINES[1:], LINES[2]] * 1500]
    advice = run("publish", [*lines, "x" * 9_000_000]).error.split()[-2:]
    assert advice == ["--skip", "3750,2500"]
    assert run("publish", lines, "--wait", *advice).code == 0
    assert [rig.status["events"] for rig in rigs] == [4500, 3000]
    assert "one number of rows for each model" in run("publish", lines, "--skip", 1).err


def test_nothing_is_sent_if_a_model_or_its_column_is_missing(cli, run, rigs, tmp_path):
    assert "urgency" in run("publish", ["term,team", "36,billing"]).error
    flags = tmp_path / "rows.csv", "--redis", rigs[0].url
    assert "nobody" in cli("publish", f"{rigs[0].model},nobody", *flags).error
    assert rigs[0].call("XLEN", "events") == 0
