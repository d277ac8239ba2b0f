"""Reading the counters of formats 1 and 2, where each was a field `["feature","value","class"]`."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from tallybayes.adaptive.pairs import PAIRS
from tallybayes.counts.keys import keys_of
from tallybayes.counts.tally import Cells, Moments, Tally
from tallybayes.data.columns import DictionaryColumn
from tallybayes.features.base import side_table
from tallybayes.features.tokens import GRAM
from tallybayes.features.vector import vector_sums
from tallybayes.spec import Spec

OLD_PARTS = ("counts", "moments", "vectors")


def read_cells(spec: Spec, hashes: Mapping[str, Mapping[str, Any]]) -> Tally:
    """From any number of the fields of those three hashes."""
    tally, tables = Tally(), defaultdict(list)
    counts, moments, vectors = (
        zip(json.loads(f"[{','.join(fields)}]"), fields.values(), strict=True)
        for fields in (hashes["counts"], hashes["moments"], hashes.get("vectors", {}))
    )
    for (name, value, label), n in counts:
        # The empty value counted a Bernoulli feature's texts.
        tables[name if value else side_table(name, "texts")].append((value, label, int(n)))
    for name, cells in tables.items():
        values, labels, amounts = zip(*cells, strict=True)
        if min(amounts) < 1:
            raise ValueError("a count is under one")
        keys, classes = keys_of(values), DictionaryColumn[str].of(labels)
        found = zip(keys.tolist(), values, strict=True)
        spellings = {key: value for key, value in found if _is_readable(spec, name, value)}
        summed = Cells.summing(keys, classes.codes, np.array(amounts), classes.values, spellings)
        tally.count(name, summed)
    for (name, band, label), text in moments:
        n, mean, m2 = text.split()
        tally.moments[name, band, label] = Moments(int(n), float(mean), float(m2))
    for (name, _, label), text in vectors:
        sums = np.array([text.split()], np.intp)
        tally.count(side_table(name, "sums"), vector_sums(sums, [label]))
    return tally


def _is_readable(spec: Spec, name: str, value: str) -> bool:
    if not value or name == PAIRS:
        return False
    feature = spec.features[name]
    has_grams = feature.has_vector or getattr(feature, "model", None) == "weighted"
    return not (has_grams and value.startswith(GRAM))
