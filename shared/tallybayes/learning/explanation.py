"""For people to read: why a row got its scores, and what a model has learned."""

import heapq
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tallybayes.data.columns import Batch, Floats
from tallybayes.features.base import Feature
from tallybayes.learning.state import State

_TOP_TOKENS = 10


def explain(state: State, batch: Batch, scores: Any) -> Iterator[dict[str, Any]]:
    """Each row's log scores by class, and the terms that add up to them."""
    shown, prior = state.shown(state.classes), np.broadcast_to(scores.prior, scores.total.shape)
    values = {name: column.to_list() for name, column in batch.features.items()}
    for row in range(len(batch)):
        tokens = {
            name: _top_tokens(state.features[name], own[row], state.classes)
            for name, own in values.items()
            if own[row] is not None
        }
        yield {
            "score": by_class(shown, scores.total[:, row]),
            "prior": by_class(shown, prior[:, row]),
            "features": {
                name: by_class(shown, evidence.log_likelihood[:, row])
                for name, evidence in scores.evidence.items()
                if evidence.given[row]
            },
            "tokens": {
                name: {token: by_class(shown, terms) for token, terms in found}
                for name, found in tokens.items()
                if found
            },
        }


def by_class(shown: list[str], scores: Floats) -> dict[str, float | None]:
    """JSON has no infinity, so a class that is ruled out gets None."""
    return dict(zip(shown, np.where(np.isfinite(scores), scores, None).tolist(), strict=True))  # type: ignore[call-overload]


def describe(state: State, log_prior: Floats, top: int) -> dict[str, Any]:
    """What `inspect` shows. Lists follow `classes`."""
    classes, shown = state.classes, state.shown(state.classes)
    with np.errstate(all="ignore"):
        features: dict[str, dict[str, Any]] = {
            name: {"kind": own.kind, "enabled": own.enabled}
            | (state.features[name].describe(classes, top) if classes else {})
            for name, own in state.spec.features.items()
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
