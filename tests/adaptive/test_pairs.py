"""Which pairs of features adaptive mode counts."""

from itertools import combinations

import numpy as np

from support.adaptive import create, parse, train
from support.rig import spelt
from tallybayes import Spec
from tallybayes.adaptive import pairs
from tallybayes.counts.keys import key_of
from tallybayes.factory import fit_spec


def test_every_pair_is_kept_where_all_fit(trained):
    assert trained.spec.pairs == (("colour", "size"),)
    assert trained.describe(1)["pairs"] == {"kept": 1, "possible": 1}


def test_past_the_budget_the_most_useful_pairs_are_kept():
    values = np.random.default_rng(0).integers(10, size=(1000, 30))
    rows = [(*x, (x[17] + x[25]) % 2) for x in values.tolist()]
    classifier = create({f"f{n}": "categorical" for n in range(30)}, rows)
    train(classifier, rows)
    assert classifier.spec.pairs[0] == ("f17", "f25")
    assert len(classifier.spec.pairs) * 10 * 10 * 2 <= pairs.BUDGET
    assert classifier.describe(1)["pairs"] == {"kept": len(classifier.spec.pairs), "possible": 435}


def test_without_a_sample_the_first_features_are_paired():
    names = [f"f{n}" for n in range(1000)]
    spec = Spec.of(
        {"label": "y", "adaptive": True, "features": dict.fromkeys(names, "categorical")}
    )
    kept = fit_spec(spec, None).pairs
    assert len(kept) == pairs.MOST
    assert set(kept) == set(combinations(names[:12], 2))


def test_pair_cells_are_pruned_rarest_first(monkeypatch):
    rows = [(f"rare{at}" if at % 2 else "common", at % 3, at % 4 // 2) for at in range(1000)]
    monkeypatch.setattr(pairs, "MAX_CELLS", 200)
    classifier = create({"a": "categorical", "b": "categorical"}, rows)
    classifier.learn(parse(classifier.spec, rows))
    kept = {cell[1:]: n for cell, n in spelt(classifier.dump()).items() if cell[0] == pairs.PAIRS}
    assert 100 < len(kept) <= 200
    assert kept[key_of("0='common' 1='0'"), "0"] == 84
