"""`evaluate --precision` gives what the service would."""

import pandas as pd
import pytest

from support.data import MIXED, mixed_rows
from tallybayes import Model

ROWS = mixed_rows(400, missing=0.3)


@pytest.fixture
def evaluate(cli, tmp_path):
    def run(spec, *flags):
        (tmp_path / "s.toml").write_text(spec.to_toml())
        pd.DataFrame(ROWS).to_json(tmp_path / "t.jsonl", orient="records", lines=True)
        return cli("evaluate", tmp_path / "t.jsonl", "--spec", tmp_path / "s.toml", *flags)

    return run


def assert_reports(report, answers, positive):
    ok = [
        (a["label"], row["y"]) for a, row in zip(answers, ROWS, strict=True) if a["status"] == "ok"
    ]
    right = [answer == label for answer, label in ok if positive in (None, answer)]
    assert 20 < len(right) < 380
    assert (report["coverage"], report["precision"]) == (len(ok) / 400, sum(right) / len(right))


@pytest.mark.faults
@pytest.mark.parametrize("positive", [None, "C0"])
def test_each_row_is_answered_and_then_learned(evaluate, positive):
    model, answers = Model(MIXED.but(precision=0.85, positive=positive)), []
    for row in ROWS:
        answers.append(model.predict(row).to_dict())
        model.learn_one(row, row["y"])
    flags = ["--positive", positive] if positive else []
    assert_reports(evaluate(MIXED, "--precision", 0.85, "--json", *flags).json, answers, positive)


@pytest.mark.faults
@pytest.mark.parametrize("positive", [None, "C0"])
def test_with_late_labels_it_is_the_served_answers_that_are_checked(evaluate, real_rig, positive):
    spec = MIXED.but(precision=0.85, positive=positive, id_field="id")
    rig, answers = real_rig(spec), []
    for at, row in enumerate(ROWS):
        answers.append(rig.ask({**row, "id": at}))
        if at >= 30:
            rig.learn({"id": at - 30, "y": ROWS[at - 30]["y"]})
    assert_reports(evaluate(spec, "--delay", 30, "--json").json, answers, positive)


def test_the_report_and_a_spec_with_settings_for_ids(evaluate):
    spec = MIXED.but(id_field="id", audit=0.1, default_label="C0", default_after="1h")
    assert "the target is 85.0%" in evaluate(spec, "--precision", 0.85, "--holdout", 0.3).out
    assert "coverage" not in evaluate(spec, "--json").json
    assert "between 0 and 1" in evaluate(spec, "--precision", 95).error
