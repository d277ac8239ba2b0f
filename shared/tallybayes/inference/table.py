"""Inference for a Python caller, whose notes go to the log."""

import logging
from collections.abc import Collection, Iterator
from typing import Any

from tallybayes.data.schema import Table, as_frame
from tallybayes.errors import InputError
from tallybayes.inference import labels
from tallybayes.inference.infer import infer
from tallybayes.inference.review import review
from tallybayes.inference.sample import Row, Sample, SampleSize
from tallybayes.spec import Spec

_log = logging.getLogger("tallybayes.inference")


def infer_from_table(table: Table, label: str, ignore: Collection[str]) -> Spec:
    sample = Sample(rows_of(table), label, SampleSize())
    found = infer(sample, label, [ignore] if isinstance(ignore, str) else ignore)
    for note in [*found.notes, *labels.rare(sample.classes)]:
        _log.info(note)
    for warning in [*labels.misspelt(sample.classes), *review(sample, found.spec)]:
        _log.warning(warning)
    return found.spec


def rows_of(table: Table) -> Iterator[Row]:
    frame = as_frame(table)
    rows: Any = table if frame is None else map(frame.__getitem__, range(len(frame)))
    for row in rows:
        if not hasattr(row, "keys"):
            raise InputError("to infer a spec, the rows need names: pass mappings or a DataFrame")
        yield dict(row)
