"""A model's state as Redis has it, and so the same from anywhere."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tallybayes.adaptive import BLEND, members
from tallybayes.errors import NoSuchModel, SetupError, TallybayesError, Unavailable
from tallybayes.learning import cutoff, outcomes
from tallybayes.learning.outcomes import OUTCOME, Quality, ratio
from tallybayes.learning.state import CODES, ClassCodes
from tallybayes.learning.weights import WEIGHTS, read_weights
from tallybayes.rows.history import show_time
from tallybayes.snapshot.checkpoint import COUNTERS
from tallybayes.spec import FORMAT, RESERVED, Spec, changes
from tallybayes.store import streams
from tallybayes.store.catalog import Found
from tallybayes.store.connection import Command
from tallybayes.store.database import ALL_KEYS, Database, Meta, Store, as_texts, checked
from tallybayes.store.rows import Extent
from tallybayes.store.streams import Backlog, Stream
from tallybayes.values import ALL_ROWS, count_events

SHOWN_FIELDS = 20  # of the unknown ones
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
            if rolling.ok_accuracy is None or spec.multilabel:
                return cls(coverage)
            return cls(coverage, *cutoff.Estimate.of(rolling.ok_accuracy, coverage * rolling.rows))
        statuses = "GETRANGE", store.key("statuses"), -spec.window, -1
        checks = "HGET", store.key("memory"), cutoff.SUMMARY
        letters, summary = store.link.pipeline([statuses, checks])
        names = cutoff.Summary.read(summary).cells(spec.window)
        blocks = store.call("HMGET", "memory", *names) if names else []
        cells = zip([cutoff.SUMMARY, *names], [summary, *blocks], strict=True)
        window = cutoff.CheckWindow(spec, {name: cell.decode() for name, cell in cells if cell})
        returns = cutoff.Returns(*(stats[name] for name in cutoff.RECENT))
        audits = returns.asked if spec.audit and not spec.default_label else 0
        return cls(
            sum(map(letters.count, cutoff.OK.encode())) / len(letters) if letters else coverage,
            *window.estimate,
            target_precision=spec.precision,
            cutoff=cutoff.probability(window.cutoff) if window.cutoff < math.inf else None,
            probe_share=returns.probe_share(spec) if spec.precision else None,
            audit_return_share=ratio(min(max(returns.returned, 0), audits), audits),
            too_few_audits=bool(audits) and returns.are_too_few(spec),
        )


class UnknownField(NamedTuple):
    """One that rows have and the spec lacks. A misspelt one silently costs accuracy."""

    name: str
    rows: int
    nearest: str | None  # the feature that it resembles most, if it resembles any


def _unknown_fields(spec: Spec, reply: list[bytes]) -> list[UnknownField]:
    """The commonest first. A label in a request is left out, as is what is now a feature."""
    if not reply:
        return []
    fields = [*spec.features, *spec.history_fields, spec.label, *RESERVED]
    known = {spec.fold(name) for name in [*fields, spec.id_field] if name}
    counts, features = as_texts(reply).items(), tuple(spec.features)
    unknown = [(name, rows) for name, rows in counts if spec.fold(name) not in known][:SHOWN_FIELDS]
    return [UnknownField(name, int(rows), _nearest(name, features)) for name, rows in unknown]


@lru_cache(4096)  # every scrape asks again
def _nearest(name: str, features: tuple[str, ...]) -> str | None:
    by_folded = {feature.casefold(): feature for feature in features}
    close = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return by_folded[close[0]] if close else None


def _commands(store: Store, spec: Spec, exact: bool) -> dict[str, Command]:
    """What to read for a `ModelStatus`, which takes the replies under the same names."""
    key, tail = store.key, -outcomes.window_size(spec) * OUTCOME.itemsize
    return {
        **{name: ("HGETALL", key(name)) for name in ("classes", "names", "stats", "paused")},
        **{stream: Backlog.command(store, stream, exact) for stream in _STREAMS},
        "heartbeats": streams.heartbeats(store),
        "slow_reader": store.script("slow_reader"),
        "parameters": ("HMGET", key("memory"), BLEND, CODES, WEIGHTS),
        **{name: ("GETRANGE", key(name), tail, -1) for name in ("window", "served_window")},
        "dead": ("XLEN", key("dead")),
        "counters": ("HGET", key("checkpoint"), COUNTERS),
        "ids": ("ZCARD", key("id_times")),
        "deferred": ("ZCARD", key("deferred_order")),
        "review": ("ZCARD", key("review")),
        "oldest_review": ("ZRANGE", key("review"), 0, 0, "WITHSCORES"),
        "history": Extent.command(store),
        "oldest_row": ("ZRANGE", key("history_times"), 0, 0, "WITHSCORES"),
        "alone": ("GETRANGE", key("alone"), 0, -1),
        "hold": ("EXISTS", key("hold")),
        "unknown_fields": ("ZRANGE", key("unknown_fields"), 0, -1, "REV", "WITHSCORES"),
    }


class ModelStatus:
    def __init__(self, store: Store, meta: Meta, replies: dict[str, Any], size: int | None) -> None:
        self.model, self._replies = store.model, replies
        self.spec = spec = meta.spec
        self.bytes = size  # None where the server will not say
        self.needs_migration = meta.format < FORMAT
        self.dead: int = replies["dead"]
        self.unknown_fields = _unknown_fields(spec, replies["unknown_fields"])

        # What it has learned, and how well. Classes go by their folded names.
        self.classes = {c: int(n) for c, n in sorted(as_texts(replies["classes"]).items())}
        self.events = count_events(self.classes)
        self.classes.pop(ALL_ROWS, None)
        self.names = {label: label for label in self.classes} | as_texts(replies["names"])
        self.names.pop(ALL_ROWS, None)
        self.stats = Counter({name: int(n) for name, n in as_texts(replies["stats"]).items()})
        blend, exceptions, weights = ((cell or b"").decode() for cell in replies["parameters"])
        self.codes = ClassCodes(self.classes, exceptions, changes.ClassRules(spec).folded_aliases)
        windows = (np.frombuffer(replies[name], OUTCOME) for name in ("window", "served_window"))
        self.window, served = (outcomes.last_rows(window, spec.window) for window in windows)
        self.rolling = Quality.of(self.window, self.codes)
        self.served = Quality.of(served, self.codes)
        self.routing = Routing.read(store, spec, self.stats, self.rolling)
        self.weights = read_weights(spec, weights)  # `prior_weight` and `weights`, if learned
        self.members = members(blend)  # of an adaptive model
        # The share of the blend's weight that the short memories carry.
        self.drift = sum(m.weight for m in self.members if m.short) if self.members else None

        # Its streams, and who works on them.
        self.backlogs = {stream: Backlog(*replies[stream]) for stream in _STREAMS}
        now_ms = self.backlogs["events"].now_ms
        self.workers = {s: streams.live_workers(replies["heartbeats"], s, now_ms) for s in _STREAMS}
        self.paused = streams.pause_reasons(replies["paused"], now_ms)
        # Why it answers alone: as found here, or else as a worker has noted.
        self.parent_problem = spec.parent and (replies["parent"] or replies["alone"].decode())
        first = replies["oldest_review"]
        self._review_age_s = max(now_ms - float(first[1]) // 1000, 0) / 1000 if first else 0.0

        # The history has all that was learned since then; zero while it never had any row.
        self.history, oldest = Extent.of(replies["history"]), replies["oldest_row"]
        self._since_us = since_us = self.history.from_us or (int(float(oldest[1])) if oldest else 0)
        self.history_span_s = max(now_ms - since_us / 1000, 0) / 1000 if since_us else None

    @classmethod
    def read(cls, store: Store) -> "ModelStatus":
        (found,) = read_statuses([store]).values()
        if type(found) is SetupError:  # what stops the reading has likely stopped the workers too
            with suppress(TallybayesError):
                pauses = streams.describe_pauses(store.link.pipeline(streams.pause_commands(store)))
                found = SetupError("; ".join([str(found), *pauses.values()]))
        if isinstance(found, TallybayesError):
            raise found
        return found

    def to_dict(self) -> dict[str, Any]:
        """What `tallybayes status --json` prints."""
        stats, replies, since_us = self.stats, self._replies, self._since_us
        events, requests = self.backlogs["events"], self.backlogs["requests"]
        tags = self.rolling.classes if self.spec.multilabel else {}
        # A user's groups that keep a stream from being trimmed.
        slow = {"events": events.behind, "requests": requests.behind}
        slow["predictions"] = replies["slow_reader"]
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
            **outcomes.f1_scores(tags.values()),
            "tags": {
                self.names[t]: {"precision": q.precision, "recall": q.recall}
                for t, q in tags.items()
            },
            "confused": [
                {"label": self.names[label], "answer": self.names[answer], "rows": rows}
                for label, answer, rows in self.rolling.confused
            ],
            **self.routing._asdict(),
            **{name: stats[name] for name in ("audits_asked", "audits_returned", "defaulted")},
            "short_memory_share": self.drift,
            **{name: stats[name] for name in ("served", "served_scored", "served_correct")},
            "served_accuracy": self.served.accuracy,
            "served_accuracy_ok": self.served.ok_accuracy,
            "served_accuracy_inconclusive": self.served.inconclusive_accuracy,
            "labelled_share": ratio(stats["served_scored"], stats["served"]),
            "label_delay_seconds": ratio(stats["label_delay_ms"] / 1000, stats["served_scored"]),
            **{name: stats[name] for name in ("duplicate", "corrected", "forgotten", "rejected")},
            **{name: stats[name] for name in ("withdrawn", "pruned", "evicted", "evicted_early")},
            "lost": stats["lost_trainers"],
            "unread": events.unread,
            "pending": events.pending,
            "deferred": replies["deferred"],
            "review_waiting": replies["review"] if self.spec.id_field else None,
            "review_age_seconds": self._review_age_s if self.spec.id_field else None,
            "paused": self.paused,
            "parent": self.spec.parent,
            "parent_down": bool(self.parent_problem),
            "parent_problem": self.parent_problem or None,
            "held": bool(replies["hold"]),
            "history_rows": self.history.rows if self.spec.history else None,
            "history_since": show_time(since_us) if since_us else None,
            "history_complete": not self.history.from_us if self.spec.history else None,
            "aliases": dict(self.spec.aliases),
            "retired": list(self.spec.retired),
            "undone": stats["undone"],
            "backlog_age_seconds": events.age_s,
            "requests_waiting": requests.unread + requests.pending,
            "held_back_by": {
                s: group.decode(errors="replace") for s, group in slow.items() if group
            },
            "dead": self.dead,
            "trainers": self.workers["events"],
            "predictors": self.workers["requests"],
            "cells": None if self.needs_migration else int(replies["counters"] or 0),
            "needs_migration": self.needs_migration,
            "ids": replies["ids"],
            "bytes": self.bytes,
            "unknown_fields": [
                {"name": name, "count": rows, "nearest": nearest}
                for name, rows, nearest in self.unknown_fields
            ],
            "newer_defaults": changes.newer_defaults(self.spec),
        }


def read_accuracy(store: Store) -> dict[str, Any]:
    """The window's accuracy, in up to 50 equal parts of about ten rows or more."""
    status, rows, points = ModelStatus.read(store), 0, []
    window = outcomes.of_rows(status.window)
    for part in np.array_split(window, min(len(window) // 10, 50) or 1) if len(window) else []:
        rows += len(part)
        points.append({"rows": rows, "accuracy": Quality.of(part, status.codes).accuracy})
    return {"rows": rows, "points": points}


def read_statuses(
    stores: Sequence[Store], exact: bool = True
) -> dict[str, ModelStatus | TallybayesError]:
    """The status of each of one database's models, in a few round trips. Each fails alone.

    `exact` counts a backlog whose length Redis has lost track of, which takes a while.
    """
    found: dict[str, ModelStatus | TallybayesError] = {}

    @contextmanager
    def failing_alone(store: Store) -> Iterator[None]:
        try:
            yield
        except TallybayesError as error:
            found[store.model] = error
        except ValueError as error:
            found[store.model] = SetupError(f"the model {store.model} is damaged: {error}")

    @cache
    def problem_of(parent: str | None) -> str:
        with suppress(TallybayesError):  # the workers may read what this user may not
            return streams.parent_problem(Store(stores[0].database, parent)) if parent else ""
        return ""

    for start in range(0, len(stores), _MODELS_PER_TRIP):
        some, gather = stores[start : start + _MODELS_PER_TRIP], stores[0].database.gather
        stored, metas = gather([(store.link, [Meta.command(store)]) for store in some]), {}
        for store, meta in zip(some, stored, strict=True):
            with failing_alone(store):
                metas[store] = Meta.of(store, *checked(meta))
        asked = {store: _commands(store, meta.spec, exact) for store, meta in metas.items()}
        states = gather([(store.link, [*commands.values()]) for store, commands in asked.items()])
        sizes = gather([(s.link, [("MEMORY", "USAGE", s.key(k)) for k in ALL_KEYS]) for s in asked])
        for store, state, usage in zip(asked, states, sizes, strict=True):
            size = sum(filter(None, usage)) if isinstance(usage, list) else None
            with failing_alone(store):
                replies = dict(zip(asked[store], checked(state), strict=True))
                replies["parent"] = problem_of(metas[store].spec.parent)
                found[store.model] = ModelStatus(store, metas[store], replies, size)
    return found


class Listing(NamedTuple):
    """Every model of a database, and the streams that lack one, in the order of their names."""

    models: list[ModelStatus]
    unreadable: dict[str, str]  # the reason, by model
    streams_without_model: dict[str, int]  # the entries that wait in each

    @classmethod
    def read(cls, database: Database, found: Found) -> "Listing":
        listing = cls([], {}, {})
        orphans = [Store(database, name) for name in sorted(found.streams - found.models)]
        lengths = database.gather([(s.link, [("XLEN", s.key("events"))]) for s in orphans])
        for store, length in zip(orphans, lengths, strict=True):
            if isinstance(length, list) and length[0]:
                listing.streams_without_model[store.model] = length[0]
        stores = [Store(database, name) for name in sorted(found.models)]
        for name, status in sorted(read_statuses(stores).items()):
            if isinstance(status, ModelStatus):
                listing.models.append(status)
            elif isinstance(status, Unavailable):
                raise status
            elif not isinstance(status, NoSuchModel):  # which was deleted meanwhile
                listing.unreadable[name] = str(status)
        return listing
