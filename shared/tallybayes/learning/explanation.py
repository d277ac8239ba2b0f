"""For people to read: why a row got its scores, and what a model has learned."""

import heapq
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tallybayes.data.columns import Batch, Floats, Mask
from tallybayes.features.base import Feature
from tallybayes.learning.state import State

_TOP_TOKENS = 10


def explain(
    state: State,
    batch: Batch,
    prior: Floats,
    features: Mapping[str, Floats],
    given: Mapping[str, Mask],
    weights: Mapping[str, float],
) -> Iterator[dict[str, Any]]:
    """Each row's log scores by class, and the terms that add up to them.

    The prior and the features' terms, by class and row, have their weights already. Tokens do not.
    """
    shown, score = state.shown(state.classes), sum(features.values(), prior)
    prior = np.broadcast_to(prior, score.shape)
    values = {name: column.to_list() for name, column in batch.features.items()}
    for row in range(len(batch)):
        tokens = {
            name: _top_tokens(state.features[name], column[row], state.classes)
            for name, column in values.items()
            if column[row] is not None
        }
        yield {
            "score": by_class(shown, score[:, row]),
            "prior": by_class(shown, prior[:, row]),
            "features": {
                name: by_class(shown, terms[:, row])
                for name, terms in features.items()
                if given[name][row]
            },
            "tokens": {
                name: {token: by_class(shown, terms, weights[name]) for token, terms in found}
                for name, found in tokens.items()
                if found
            },
        }


def by_class(shown: list[str], scores: Floats, weight: float = 1.0) -> dict[str, float | None]:
    """JSON has no infinity, so a class that is ruled out gets None."""
    pairs = zip(shown, scores.tolist(), strict=True)
    return {label: weight * score if math.isfinite(score) else None for label, score in pairs}


def describe(state: State, log_prior: Floats, top: int) -> dict[str, Any]:
    """What `inspect` shows. Lists follow `classes`."""
    classes, shown = state.classes, state.shown(state.classes)
    with np.errstate(all="ignore"):
        features: dict[str, dict[str, Any]] = {
            name: {"kind": feature.kind, "enabled": feature.enabled}
            | (state.features[name].describe(classes, top) if classes else {})
            for name, feature in state.spec.features.items()
        }
    for feature in features.values():
        for item in feature.get("telling", ()):
            item["class"] = shown[item["class"]]
    return {
        "events": state.events,
        "classes": shown,
        "counts": [state.class_counts[label] for label in classes],
        "priors": list(map(math.exp, log_prior)),
        "features": features,
    }


def _top_tokens(feature: Feature[Any], value: Any, classes: list[str]) -> list[tuple[str, Floats]]:
    def spread(item: tuple[str, Floats]) -> float:
        return float(np.ptp(np.nan_to_num(item[1], neginf=-1e9, posinf=1e9)))

    with np.errstate(all="ignore"):
        return heapq.nlargest(_TOP_TOKENS, feature.contributions(value, classes), key=spread)
