"""The figures on ranking and thresholds, against scikit-learn's and against plain counting."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from support.data import MIXED, mixed_rows
from tallybayes import Model
from tallybayes_worker.evaluation.scoreboard import Ranking


@pytest.fixture
def evaluate(cli, tmp_path):
    """The report on the last half of some rows, with that half's labels and probabilities."""

    def run(rows, *flags):
        (tmp_path / "s.toml").write_text(MIXED.to_toml())
        pd.DataFrame(rows).to_json(tmp_path / "t.jsonl", orient="records", lines=True)
        model, half = Model(MIXED), len(rows) // 2
        model.learn_many(rows[:half])
        flags = "--spec", tmp_path / "s.toml", "--holdout", 0.5, *flags
        result = cli("evaluate", tmp_path / "t.jsonl", *flags)
        labels = pd.Series([row["y"] for row in rows[half:]])
        return result, labels, pd.DataFrame(model.predict_proba_many(rows[half:]))

    return run


@pytest.mark.parametrize("rarer", ["C0", "C1"])
def test_the_rarer_of_two_classes_is_ranked(evaluate, rarer):
    rows = [row for n, row in enumerate(mixed_rows(600, classes=2)) if row["y"] != rarer or n % 2]
    result, labels, shares = evaluate(rows[: len(rows) // 2 * 2], "--json")
    truth = labels == rarer, shares[rarer]
    assert result.json["positive"] == rarer
    assert result.json["average_precision"] == pytest.approx(
        metrics.average_precision_score(*truth)
    )
    assert result.json["roc_auc"] == pytest.approx(metrics.roc_auc_score(*truth))


def test_top_three_and_thresholds_on_confidence(evaluate):
    result, labels, shares = evaluate(mixed_rows(600, classes=6), "--json")
    top3 = metrics.top_k_accuracy_score(labels, shares, k=3)
    assert result.json["accuracy"] < result.json["top3_accuracy"] == pytest.approx(top3)
    assert "roc_auc" not in result.json
    for point in result.json["thresholds"][:4]:
        sure = shares.max(axis=1) >= point["threshold"]
        assert point["coverage"] == pytest.approx(sure.mean())
        assert point["precision"] == pytest.approx((shares.idxmax(axis=1) == labels)[sure].mean())


def test_a_named_positive_class(evaluate, tmp_path):
    rows = mixed_rows(600, classes=4)
    result, labels, shares = evaluate(rows, "--positive", "c2", "--json")
    assert result.json["roc_auc"] == pytest.approx(
        metrics.roc_auc_score(labels == "C2", shares["C2"])
    )
    for point in result.json["thresholds"][:6]:
        flagged = labels == "C2", shares["C2"] >= point["threshold"]
        assert point["precision"] == pytest.approx(metrics.precision_score(*flagged))
        assert point["recall"] == pytest.approx(metrics.recall_score(*flagged))
    out = evaluate(rows, "--positive", "c2", "--plot", tmp_path / "p.svg")[0].out
    assert "flagging C2 when" in out
    assert "average precision" in out
    assert "Flagging 'C2'" in (tmp_path / "p.svg").read_text()
    assert "no class 'C9' among 'C0'" in evaluate(rows, "--positive", "C9")[0].error


def test_close_scores_are_merged_so_that_memory_stays_flat():
    chance, ranking = np.random.default_rng(0), Ranking(distinct=2000)
    hits = chance.random(50_000) < 0.1
    scores = chance.normal(2 * hits, 1)
    for part in np.split(np.arange(50_000), 10):
        ranking.add(scores[part], hits[part])
    assert len(ranking.curve().rows) <= 2000
    assert ranking.curve().roc_auc == pytest.approx(metrics.roc_auc_score(hits, scores), abs=1e-4)
