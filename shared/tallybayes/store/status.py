"""A model's state as Redis has it, and so the same from anywhere."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tallybayes.adaptive import BLEND, Expert, members
from tallybayes.errors import NoSuchModel, SetupError, SpecError, TallybayesError, Unavailable
from tallybayes.learning.audits import OK, RECENT, Returns
from tallybayes.learning.cutoff import SUMMARY, CheckWindow, Estimate, Summary, probability
from tallybayes.learning.outcomes import OUTCOME, Quality, ratio
from tallybayes.learning.state import CODES, ClassCodes
from tallybayes.learning.weights import WEIGHTS, read_weights
from tallybayes.rows.history import show_time
from tallybayes.snapshot.checkpoint import COUNTERS
from tallybayes.spec import Spec, changes, check_format
from tallybayes.spec.changes import ClassRules
from tallybayes.store import unknown_fields
from tallybayes.store.catalog import Found
from tallybayes.store.connection import Command
from tallybayes.store.database import ALL_KEYS, Database, Store, read_meta
from tallybayes.store.rows import Extent
from tallybayes.store.streams import (
    Backlog,
    Stream,
    describe_pauses,
    heartbeats,
    live_workers,
    pause_commands,
    pause_reasons,
)
from tallybayes.store.unknown_fields import UnknownField

_STREAMS: tuple[Stream, ...] = ("events", "requests")
_MODELS_PER_TRIP = 50  # so that Redis serves others in between


class Routing(NamedTuple):
    """How many answers can be acted on, and how often those are right. The fields are JSON keys."""

    coverage: float | None = None
    precision: float | None = None
    precision_low: float | None = None
    precision_high: float | None = None
    target_precision: float | None = None
    cutoff: float | None = None
    probe_share: float | None = None
    audit_return_share: float | None = None
    too_few_audits: bool = False

    @classmethod
    def read(cls, store: Store, spec: Spec, stats: Counter[str], rolling: Quality) -> "Routing":
        coverage = None if rolling.inconclusive is None else 1 - rolling.inconclusive
        if not spec.checks_answers:
            # With ids the labels may come mostly for hard rows, and then they would mislead.
            if spec.id_field or coverage is None:
                return cls()
            if rolling.ok_accuracy is None:
                return cls(coverage)
            return cls(coverage, *Estimate.of(rolling.ok_accuracy, coverage * rolling.rows))
        key = store.key("memory")
        summary, letters = store.link.pipeline(
            [("HGET", key, SUMMARY), ("GETRANGE", store.key("statuses"), -spec.window, -1)]
        )
        names = Summary.read(summary).cells(spec.window)
        cells = zip(names, store.link.call("HMGET", key, *names) if names else [], strict=True)
        window = CheckWindow(spec, {n: c.decode() for n, c in [(SUMMARY, summary), *cells] if c})
        returns = Returns(*(stats[name] for name in RECENT))
        audits = returns.asked if spec.audit and not spec.default_label else 0
        return cls(
            sum(map(letters.count, OK.encode())) / len(letters) if letters else coverage,
            *window.estimate,
            target_precision=spec.precision,
            cutoff=probability(window.cutoff) if window.cutoff < math.inf else None,
            probe_share=returns.probe_share(spec) if spec.precision else None,
            audit_return_share=ratio(min(max(returns.returned, 0), audits), audits),
            too_few_audits=bool(audits) and returns.are_too_few(spec),
        )


@dataclass(frozen=True)
class ModelStatus:
    model: str
    spec: Spec
    classes: dict[str, int]  # by folded name
    names: dict[str, str]
    stats: Counter[str]
    rolling: Quality
    served: Quality
    routing: Routing
    backlogs: dict[Stream, Backlog]
    slow_groups: dict[str, str]  # by stream, a user's group that keeps it from being trimmed
    workers: dict[Stream, int]
    dead: int
    cells: int
    ids: int
    deferred: int
    review_waiting: int
    review_age_s: float
    history: Extent
    history_since_us: int  # it holds all that was learned since; zero while it never held any
    held: bool  # a repair or an import keeps trainers from committing
    unknown_fields: list[UnknownField]
    paused: dict[str, str]  # the reason, by role
    members: list[Expert]  # of an adaptive model
    weights: dict[str, Any]  # `prior_weight` and `weights`, of a model that learns them
    bytes: int | None  # None where the server will not say

    @classmethod
    def read(cls, store: Store) -> "ModelStatus":
        (found,) = read_statuses([store]).values()
        if type(found) is SetupError:  # what stops the reading has likely stopped the workers too
            with suppress(TallybayesError):
                pauses = describe_pauses(store.link.pipeline(pause_commands(store)))
                found = SetupError("; ".join([str(found), *pauses.values()]))
        if isinstance(found, TallybayesError):
            raise found
        return found

    @property
    def events(self) -> int:
        return sum(self.classes.values())

    @property
    def drift(self) -> float | None:
        """The share of the blend's weight that the short memories carry."""
        return sum(m.weight for m in self.members if m.short) if self.members else None

    @property
    def history_span_s(self) -> float | None:
        since_ms = self.history_since_us / 1000
        return max(self.backlogs["events"].now_ms - since_ms, 0) / 1000 if since_ms else None

    def to_dict(self) -> dict[str, Any]:
        """What `tallybayes status --json` prints."""
        stats, events, since_us = self.stats, self.backlogs["events"], self.history_since_us
        delay = ratio(stats["label_delay_ms"] / 1000, stats["served_scored"])
        return {
            "model": self.model,
            "events": self.events,
            "classes": {self.names[label]: n for label, n in self.classes.items()},
            "scored": stats["scored"],
            "correct": stats["correct"],
            "rolling_accuracy": self.rolling.accuracy,
            "rolling_majority_accuracy": self.rolling.majority_accuracy,
            "rolling_repeat_accuracy": self.rolling.repeat_accuracy,
            "rolling_log_loss": self.rolling.log_loss,
            "confused": [
                {"label": self.names[label], "answer": self.names[answer], "rows": rows}
                for label, answer, rows in self.rolling.confused
            ],
            **self.routing._asdict(),
            **{name: stats[name] for name in ("audits_asked", "audits_returned", "defaulted")},
            "short_memory_share": self.drift,
            "served": stats["served"],
            "served_scored": stats["served_scored"],
            "served_correct": stats["served_correct"],
            "served_accuracy": self.served.accuracy,
            "served_accuracy_ok": self.served.ok_accuracy,
            "served_accuracy_inconclusive": self.served.inconclusive_accuracy,
            "labelled_share": ratio(stats["served_scored"], stats["served"]),
            "label_delay_seconds": delay,
            **{name: stats[name] for name in ("duplicate", "corrected", "forgotten", "rejected")},
            **{name: stats[name] for name in ("withdrawn", "pruned", "evicted", "evicted_early")},
            "lost": stats["lost_trainers"],
            "unread": events.unread,
            "pending": events.pending,
            "deferred": self.deferred,
            "review_waiting": self.review_waiting if self.spec.id_field else None,
            "review_age_seconds": self.review_age_s if self.spec.id_field else None,
            "paused": self.paused,
            "held": self.held,
            "history_rows": self.history.rows if self.spec.history else None,
            "history_since": show_time(since_us) if since_us else None,
            "history_complete": not self.history.from_us if self.spec.history else None,
            "aliases": dict(self.spec.aliases),
            "retired": list(self.spec.retired),
            "undone": stats["undone"],
            "backlog_age_seconds": events.age_s,
            "requests_waiting": self.backlogs["requests"].unread
            + self.backlogs["requests"].pending,
            "held_back_by": self.slow_groups,
            "dead": self.dead,
            "trainers": self.workers["events"],
            "predictors": self.workers["requests"],
            "cells": self.cells,
            "ids": self.ids,
            "bytes": self.bytes,
            "unknown_fields": [
                {"name": name, "count": rows, "nearest": nearest}
                for name, rows, nearest in self.unknown_fields
            ],
            "newer_defaults": changes.newer_defaults(self.spec),
        }


def read_accuracy(store: Store) -> dict[str, Any]:
    """The window's accuracy, in up to 50 equal parts of about ten rows or more."""
    spec = read_meta(store).spec
    window, classes, codes = store.link.pipeline(
        [
            ("GETRANGE", store.key("window"), -spec.window * OUTCOME.itemsize, -1),
            ("HGETALL", store.key("classes")),
            ("HGET", store.key("memory"), CODES),
        ]
    )
    known = ClassCodes(as_texts(classes), (codes or b"").decode(), ClassRules(spec).folded_aliases)
    outcomes, rows, points = np.frombuffer(window, OUTCOME), 0, []
    for part in np.array_split(outcomes, min(len(outcomes) // 10, 50) or 1) if window else []:
        rows += len(part)
        points.append({"rows": rows, "accuracy": Quality.of(part, known).accuracy})
    return {"rows": rows, "points": points}


def read_statuses(
    stores: Sequence[Store], exact: bool = True
) -> dict[str, ModelStatus | TallybayesError]:
    """The status of each of one database's models, in a few round trips. Each fails alone.

    `exact` counts a backlog whose length Redis has lost track of, which takes a while.
    """
    found: dict[str, ModelStatus | TallybayesError] = {}
    for start in range(0, len(stores), _MODELS_PER_TRIP):
        found |= _read_together(stores[start : start + _MODELS_PER_TRIP], exact)
    return found


def _read_together(
    stores: Sequence[Store], exact: bool
) -> dict[str, ModelStatus | TallybayesError]:
    found: dict[str, ModelStatus | TallybayesError] = {}
    specs: dict[Store, Spec] = {}
    gather = stores[0].database.gather
    metas = gather([(s.link, [("HMGET", s.key("meta"), "format", "spec")]) for s in stores])
    for store, meta in zip(stores, metas, strict=True):
        try:
            specs[store] = _spec_in(meta, store)
        except TallybayesError as error:
            found[store.model] = error
    states = gather([(s.link, _commands(s, spec, exact)) for s, spec in specs.items()])
    sizes = gather(
        [(s.link, [("MEMORY", "USAGE", key) for key in s.keys(*ALL_KEYS)]) for s in specs]
    )
    for store, state, by_key in zip(specs, states, sizes, strict=True):
        size = sum(filter(None, by_key)) if isinstance(by_key, list) else None
        try:
            found[store.model] = (
                _status(store, specs[store], state, size) if isinstance(state, list) else state
            )
        except TallybayesError as error:
            found[store.model] = error
        except ValueError as error:
            found[store.model] = SetupError(f"the model {store.model} is damaged: {error}")
    return found


def _spec_in(meta: list[Any] | TallybayesError, store: Store) -> Spec:
    if isinstance(meta, TallybayesError):
        raise meta
    ((version, spec),) = meta
    if version is None:
        raise store.absent()
    check_format(int(version) if version.isdigit() else version, f"the model {store.model}")
    try:
        return _parse_spec(spec)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise SpecError(f"the spec of the model {store.model} cannot be read: {error}") from None


@lru_cache(2048)
def _parse_spec(stored: bytes) -> Spec:
    return Spec.from_stored(json.loads(stored))


def _commands(store: Store, spec: Spec, exact: bool) -> list[Command]:
    """In the order in which `_status` takes their replies."""
    tail = -spec.window * OUTCOME.itemsize
    return [
        *(("HGETALL", key) for key in store.keys("classes", "names", "stats", "paused")),
        *(Backlog.command(store, stream, exact) for stream in _STREAMS),
        heartbeats(store),
        store.script("slow_reader"),
        ("HMGET", store.key("memory"), BLEND, CODES, WEIGHTS),
        *(("GETRANGE", key, tail, -1) for key in store.keys("window", "served_window")),
        ("XLEN", store.key("dead")),
        ("HGET", store.key("checkpoint"), COUNTERS),
        *(("ZCARD", key) for key in store.keys("id_times", "deferred_order", "review")),
        ("ZRANGE", store.key("review"), 0, 0, "WITHSCORES"),
        Extent.command(store),
        ("ZRANGE", store.key("history_times"), 0, 0, "WITHSCORES"),
        ("EXISTS", store.key("hold")),
        unknown_fields.command(store),
    ]


def _status(store: Store, spec: Spec, replies: list[Any], size: int | None) -> ModelStatus:
    reply = iter(replies).__next__
    counts, names, stats, paused = as_texts(reply()), as_texts(reply()), as_texts(reply()), reply()
    backlogs, beats = {stream: Backlog(*reply()) for stream in _STREAMS}, reply()
    slow_groups = {stream: b.behind for stream, b in backlogs.items()} | {"predictions": reply()}
    blend, exceptions, weights = ((cell or b"").decode() for cell in reply())
    classes, now_ms = {c: int(n) for c, n in sorted(counts.items())}, backlogs["events"].now_ms
    codes = ClassCodes(classes, exceptions, ClassRules(spec).folded_aliases)
    totals = Counter({name: int(n) for name, n in stats.items()})
    rolling, served = (Quality.of(np.frombuffer(reply(), OUTCOME), codes) for _ in range(2))
    return ModelStatus(
        model=store.model,
        spec=spec,
        classes=classes,
        names={label: label for label in classes} | names,
        stats=totals,
        backlogs=backlogs,
        slow_groups={s: name.decode(errors="replace") for s, name in slow_groups.items() if name},
        workers={stream: live_workers(beats, stream, now_ms) for stream in _STREAMS},
        paused=pause_reasons(paused, now_ms),
        rolling=rolling,
        served=served,
        routing=Routing.read(store, spec, totals, rolling),
        dead=reply(),
        cells=int(reply() or 0),
        ids=reply(),
        deferred=reply(),
        review_waiting=reply(),
        review_age_s=max(now_ms - float(first[1]) // 1000, 0) / 1000 if (first := reply()) else 0.0,
        history=(history := Extent.of(reply())),
        history_since_us=_since(history, reply()),
        held=bool(reply()),
        unknown_fields=unknown_fields.read(spec, reply()),
        members=members(blend),
        weights=read_weights(spec, weights),
        bytes=size,
    )


def _since(history: Extent, oldest: list[bytes]) -> int:
    return history.from_us or (int(float(oldest[1])) if oldest else 0)


def as_texts(flat: list[bytes]) -> dict[str, str]:
    """A raw HGETALL reply as a dict."""
    texts = map(bytes.decode, flat)
    return dict(zip(texts, texts, strict=True))


class Listing(NamedTuple):
    """Every model of a database, and the streams that lack one, in the order of their names."""

    models: list[ModelStatus]
    unreadable: dict[str, str]  # the reason, by model
    streams_without_model: dict[str, int]  # the entries that wait in each

    @classmethod
    def read(cls, database: Database, found: Found) -> "Listing":
        listing = cls([], {}, _lengths(database, found.streams - found.models))
        stores = [Store(database, name) for name in sorted(found.models)]
        for name, status in sorted(read_statuses(stores).items()):
            if isinstance(status, ModelStatus):
                listing.models.append(status)
            elif isinstance(status, Unavailable):
                raise status
            elif not isinstance(status, NoSuchModel):  # which was deleted meanwhile
                listing.unreadable[name] = str(status)
        return listing


def _lengths(database: Database, names: set[str]) -> dict[str, int]:
    stores = [Store(database, name) for name in sorted(names)]
    replies = database.gather([(s.link, [("XLEN", s.key("events"))]) for s in stores])
    return {
        store.model: reply[0]
        for store, reply in zip(stores, replies, strict=True)
        if not isinstance(reply, TallybayesError) and reply[0]
    }
