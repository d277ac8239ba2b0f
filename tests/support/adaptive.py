"""Generated streams, and adaptive models that learn them in process."""

import random

import numpy as np

from tallybayes import Spec
from tallybayes.adaptive import BINS, BLEND, members
from tallybayes.counts.tally import Tally
from tallybayes.data.schema import Schema
from tallybayes.factory import fit_spec, new_classifier
from tallybayes.snapshot import checkpoint

BINNED = {"kind": "binned", "bins": BINS}
MIXED = {
    "colour": "categorical",
    "size": BINNED,
    "weight": "gaussian",
    "note": {"kind": "text", "model": "multinomial"},
}


def parse(spec, rows):
    parsed = Schema(spec, labelled=True).parse(rows)
    assert not parsed.rejected
    return parsed.batch


def create(features, rows, **settings):
    spec = Spec.of({"label": "y", "adaptive": True, "features": features, **settings})
    return new_classifier(fit_spec(spec, parse(spec, rows[:1000])))


def train(classifier, rows, size=1000, followers=()):
    """Test, then train. Followers get each commit's delta, as from the change log."""
    found = []
    for start in range(0, len(rows), size):
        update = classifier.test_then_tally(parse(classifier.spec, rows[start : start + size]))
        classifier.add(update.added)
        for follower in followers:
            follower.add(update.added)
        found.append(update.outcomes)
    return np.concatenate(found)


def answers(classifier, rows):
    return classifier.predict(parse(classifier.spec, rows))[0].probabilities


def rebuilt(classifier):
    """A replica that loads the stored cells in small pages, in no order."""
    parts = checkpoint.as_parts(classifier.dump(), most_bytes=2000)
    stored = [*checkpoint.tallies(parts | {"memory": {}})]
    stored += (Tally(parameters={key: text}) for key, text in parts["memory"].items())
    random.Random(0).shuffle(stored)
    replica = new_classifier(classifier.spec)
    for page in stored:
        replica.add(page)
    return replica


def short_share(classifier):
    return sum(member.weight for member in members(classifier.parameters[BLEND]) if member.short)


def mixed(n, seed=0):
    """Every kind of feature, with gaps, rare values, and a class that comes late."""
    rng, rows = random.Random(seed), []
    for at in range(n):
        y = rng.randrange(2 if at < n // 3 else 3)
        row = {
            "colour": f"c{y + int(rng.expovariate(0.5))}",
            "size": rng.gauss(y, 1),
            "weight": rng.gauss(1000 - y, 2),
            "note": " ".join(f"w{y + int(rng.expovariate(0.1))}" for _ in range(rng.randrange(6))),
        }
        row.pop(rng.choice([*row, *"......"]), None)
        rows.append(row | {"y": "CAB"[y]})
    return rows


def drifting(changed, seed=0):
    """The label follows `a`, or where `changed` is true, the opposite of `b`."""
    points = np.random.default_rng(seed).normal(size=(len(changed), 3))
    labels = np.where(changed, points[:, 1] < 0, points[:, 0] > 0)
    return [
        dict(zip("abcy", (*x, y), strict=True))
        for x, y in zip(points.tolist(), labels.tolist(), strict=True)
    ]


def copies(n, share=0.5):
    """One feature that is right four times in five, ten times over."""
    rng = np.random.default_rng(1)
    labels = rng.random(n) < share
    said = labels == (rng.random(n) < 0.8)
    return [
        dict.fromkeys("abcdefghij", str(x)) | {"y": str(y)}
        for x, y in zip(said, labels, strict=True)
    ]
