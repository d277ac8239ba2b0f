"""What adaptive mode is for: drift, correlated features and calibration."""

import random

import numpy as np
import pytest

from support.adaptive import (
    BINNED,
    answers,
    copies,
    create,
    drifting,
    parse,
    short_share,
    train,
)
from tallybayes.adaptive import BLEND, members


def test_it_recovers_from_abrupt_drift_and_signals_it():
    rows, features = drifting(np.arange(3600) >= 3000), dict.fromkeys("abc", BINNED)
    classifier = create(features, rows)
    train(classifier, rows[:3000])
    calm = short_share(classifier)
    after = train(classifier, rows[3000:])
    plain = train(create(features, rows, adaptive=False, weights="equal"), rows)
    assert after["correct"][-300:].mean() > 0.9 > 0.65 > plain["correct"][-300:].mean()
    assert short_share(classifier) > max(0.5, calm + 0.25)


def test_it_follows_gradual_drift():
    angles = np.linspace(0, np.pi, 4000)
    points = np.random.default_rng(0).normal(size=(2, len(angles)))
    labels = points[0] * np.cos(angles) + points[1] * np.sin(angles) > 0
    rows = [(a, b, str(y)) for a, b, y in zip(*points.tolist(), labels, strict=True)]
    features = {"a": "gaussian", "b": "gaussian"}
    adaptive, plain = (
        train(create(features, rows, adaptive=on, weights="equal"), rows) for on in (True, False)
    )
    assert adaptive["correct"][-2000:].mean() > 0.93 > 0.7 > plain["correct"][-2000:].mean()


@pytest.mark.faults
def test_it_follows_drift_in_text():
    rng, rows = random.Random(0), []
    for at in range(2400):
        topic = rng.randrange(3)
        words = [f"t{topic}w{rng.randrange(100)}" for _ in range(4)] + ["the", f"x{at % 7}"]
        rows.append((" ".join(words), (topic + (at >= 2000)) % 3))
    correct = train(create({"text": "text"}, rows), rows)["correct"]
    assert correct[1000:2000].mean() > 0.98
    assert correct[-200:].mean() > 0.95


def test_ten_copies_of_a_feature_count_as_one():
    rows = copies(3000)
    classifier = create(dict.fromkeys("abcdefghij", "categorical"), rows)
    later = train(classifier, rows)[1000:]
    assert later["confidence"].mean() == pytest.approx(0.8, abs=0.02)
    assert answers(classifier, rows[:10]).max(axis=1) == pytest.approx(0.8, abs=0.06)


def test_it_is_calibrated_and_near_the_optimum_on_correlated_numbers():
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(6000, 3))
    truth = 1 / (1 + np.exp(-hidden @ [2, -1, 0.5]))
    labels = rng.random(len(truth)) < truth
    points = hidden @ rng.normal(size=(3, 8)) + rng.normal(0, 0.05, (len(truth), 8))
    rows = [(*x, y) for x, y in zip(points.tolist(), labels.tolist(), strict=True)]
    classifier = create(dict.fromkeys("abcdefgh", BINNED), rows)
    later = train(classifier, rows)[1000:]
    deciles = (later["confidence"] * 10).astype(int)
    assert abs(np.bincount(deciles, later["confidence"] - later["correct"])).sum() < 0.02 * len(
        later
    )
    assert later["loss"].mean() < 0.02 - np.log(np.where(labels, truth, 1 - truth))[1000:].mean()


def test_the_blend_keeps_up_with_its_best_expert():
    rows = drifting(np.arange(2500) % 1000 >= 500)
    classifier = create(dict.fromkeys("abc", BINNED), rows)
    losses = train(classifier, rows)["loss"]
    recent = np.average(losses, weights=0.5 ** (np.arange(len(losses))[::-1] / 300))
    assert recent < min(member.log_loss for member in members(classifier.parameters[BLEND]))


def test_pairs_see_what_neither_feature_shows_alone():
    rng = random.Random(0)
    rows = [(a := rng.randrange(4), b := rng.randrange(4), (a + b) % 2) for _ in range(600)]
    classifier = create({"a": "categorical", "b": "categorical"}, rows)
    assert train(classifier, rows)["correct"][300:].all()
    losses = {member["name"]: member["log_loss"] for member in classifier.describe(1)["members"]}
    assert losses["pairs"] < 0.3 < 0.6 < losses["plain"]


@pytest.mark.parametrize("classes", [2, 20])
def test_with_late_labels_it_does_not_lean_on_the_last_label(classes):
    rng, delay = np.random.default_rng(0), 500
    labels = rng.integers(classes, size=200).repeat(20)
    said = np.where(rng.random(len(labels)) < 0.6, labels, rng.integers(classes, size=len(labels)))
    rows = list(zip(said.tolist(), labels.tolist(), strict=True))

    def accuracy(adaptive, noted):
        classifier, served = create({"x": "categorical"}, rows, adaptive=adaptive), []
        batch, served_scores = parse(classifier.spec, rows), [b""] * len(rows)
        for start in range(delay, len(rows), delay):
            order = np.arange(start, start + delay).repeat(2) - np.tile([0, delay], delay)
            learn = order < start
            given = [served_scores[row] for row in order]
            update = classifier.test_then_tally(batch.take(order), learn, given)
            classifier.add(update.added)
            served += update.outcomes["correct"][~learn].tolist()
            if noted:
                served_scores[start : start + delay] = update.served_scores[::2]
        return np.mean(served[3 * delay :])

    plain = accuracy(False, False)
    assert accuracy(True, True) > plain - 0.005
    assert accuracy(True, False) < plain - 0.1
