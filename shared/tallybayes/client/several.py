"""Several questions about one row. Each is a model, and a list of their names reaches them all."""

from collections.abc import Sequence
from typing import Any

from tallybayes.errors import InputError
from tallybayes.inference.sample import flatten
from tallybayes.spec import LABEL_ALIAS, Spec
from tallybayes.values import to_name

_MOST_MODELS = 100


def model_names(text: str) -> list[str]:
    """`team,urgency` as its names, each once."""
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    if len(names) > _MOST_MODELS:
        raise InputError(f"{len(names):,} models is over the limit of {_MOST_MODELS}", "limit")
    return names


def share_out(rows: Sequence[Any], specs: Sequence[Spec]) -> list[list[int]]:
    """For each model, the positions of the rows that hold its label.

    A row that holds none goes to the first model, so that it is rejected and does not vanish.
    """
    shares: list[list[int]] = [[] for _ in specs]
    for at, row in enumerate(rows):
        if isinstance(row, list):
            raise InputError("rows for several models must be objects: a tuple has only one label")
        fields = list(flatten(row)) if isinstance(row, dict) else []
        takers = [s for s, spec in zip(shares, specs, strict=True) if _holds_label(fields, spec)]
        for share in takers or shares[:1]:
            share.append(at)
    return shares


def _holds_label(fields: list[tuple[str, Any]], spec: Spec) -> bool:
    names = spec.fold(spec.label), LABEL_ALIAS
    return any(spec.fold(name) in names and not _is_missing(value, spec) for name, value in fields)


def _is_missing(value: object, spec: Spec) -> bool:
    try:
        return spec.fold(to_name(value)) in ("", *map(spec.fold, spec.missing))
    except InputError:  # an array, or a bad value: the model judges it
        return False
