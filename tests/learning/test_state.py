"""Two classes stay apart even where their names have one CRC32."""

import random
import zlib

import numpy as np
import pytest

from support.rig import as_spec
from tallybayes.data.columns import MISSING
from tallybayes.data.schema import Schema
from tallybayes.factory import fit_spec, new_classifier
from tallybayes.learning.outcomes import Quality
from tallybayes.learning.state import CODES, ClassCodes

ONE, OTHER = "plumless", "buckeroo"


def test_a_code_is_the_crc32_until_another_class_has_that():
    first = ClassCodes(["a", ONE])
    assert (first["a"], first[ONE], first.cell) == (zlib.crc32(b"a"), zlib.crc32(b"buckeroo"), "")
    both = first.including([OTHER])
    assert both[ONE] == first[ONE] != both[OTHER]
    assert OTHER not in both.cell
    assert dict(ClassCodes([OTHER, ONE, "a"], both.cell)) == dict(both)


def test_an_alias_is_read_as_the_class_that_it_became():
    before = ClassCodes(["a", "b", "c"])
    after = ClassCodes(["b", "z"], aliases={"a": "b"})
    assert after.find(before.by_position).tolist() == [0, 0, MISSING, MISSING]


@pytest.mark.parametrize("adaptive", [False, True])
def test_they_are_scored_as_any_other_two_classes_are(adaptive):
    chance = random.Random(0)
    picks = [0] * 20 + [chance.randrange(2) for _ in range(280)]
    numbers = [chance.gauss(pick, 0.5) for pick in picks]

    def run(names):
        spec = fit_spec(as_spec({"adaptive": adaptive, "features": {"x": "gaussian"}}), None)
        model, found = new_classifier(spec), []
        rows = [(x, names[pick]) for x, pick in zip(numbers, picks, strict=True)]
        for start in range(0, len(rows), 20):
            batch = Schema(spec, labelled=True).parse(rows[start : start + 20]).batch
            update = model.test_then_tally(batch)
            model.add(update.added)
            found.append(update.outcomes)
        codes = ClassCodes(model.classes, model.parameters.get(CODES, ""))
        quality = Quality.of(np.concatenate(found), codes)
        return [quality.classes[name] for name in names], quality.log_loss, quality.repeat_accuracy

    assert run([ONE, OTHER]) == run(["p", "b"])
