"""Every metric family: its name after `tallybayes_`, its meaning, and where its samples come from.

A name that ends in `_total` is a counter. The overview has all that the alerts need.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar, get_args

from prometheus_client import Histogram
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from tallybayes.errors import Kind
from tallybayes.learning.outcomes import ClassQuality, ratio
from tallybayes.learning.prediction import STATUSES
from tallybayes.store.commit import REFUSALS
from tallybayes.store.status import ModelStatus
from tallybayes_worker.runtime.handle import ModelHandle
from tallybayes_worker.runtime.meters import CLASS_SERIES, Meters
from tallybayes_worker.runtime.scheduler import Scheduler, Selection

Source = TypeVar("Source")

_ROLES = {"events": "trainer", "requests": "predictor"}
_EVENT_OUTCOMES = ("learned", "duplicate", "corrected", "forgotten", "rejected")
_WEIGHT_SERIES = 50
_OVERVIEW_BUCKETS = ("0.25", "+Inf")  # the alert on slow answers reads these


class Process(NamedTuple):
    workers: Sequence[Scheduler]
    selection: Selection
    redis_up: bool


class Served(NamedTuple):
    """One model at one scrape."""

    handles: Mapping[str, ModelHandle]  # by role
    status: ModelStatus | None  # None if it could not be read
    report: Mapping[str, Any]  # the status under the keys of `status --json`
    redis_up: bool
    detailed: bool
    discovered: bool


class Family(NamedTuple, Generic[Source]):
    name: str
    meaning: str
    # A number, or numbers by the values of `labels`, or a histogram. None gives no sample.
    read: Callable[[Source], Any]
    labels: Sequence[str] = ()
    is_histogram: bool = False

    def empty(self) -> Metric:
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        make = HistogramMetricFamily if self.is_histogram else kind
        return make(f"tallybayes_{self.name}", self.meaning)

    def add(self, metric: Metric, source: Source, labels: dict[str, str], brief: bool) -> None:
        found, name = self.read(source), f"tallybayes_{self.name}"
        if isinstance(found, Histogram):
            for part, bucket, value, *_ in next(iter(found.collect())).samples:
                suffix, bound = part[part.rindex("_") :], bucket.get("le", "+Inf")
                if suffix != "_created" and (not brief or bound in _OVERVIEW_BUCKETS):
                    metric.add_sample(name + suffix, labels | bucket, value)
            return
        for key, value in found.items() if isinstance(found, Mapping) else [((), found)]:
            if value is not None:
                named = zip(self.labels, [key] if isinstance(key, str) else key, strict=True)
                metric.add_sample(name, labels | dict(named), float(value))


Read = Callable[[Served], Any]


def _report(key: str) -> Read:
    return lambda model: model.report.get(key)


def _status(read: Callable[[ModelStatus], Any]) -> Read:
    return lambda model: read(model.status) if model.status else None


def _by_class(measure: Callable[[ClassQuality, int], float | None]) -> Read:
    def read(s: ModelStatus) -> dict[str, float | None]:
        largest = sorted(s.classes, key=lambda label: -s.classes[label])[:CLASS_SERIES]
        return {s.names[c]: measure(s.rolling.classes[c], s.rolling.rows) for c in largest}

    return _status(read)


def _of(role: str, read: Callable[[Meters], Any]) -> Read:
    return lambda model: read(model.handles[role].meters) if role in model.handles else None


def _by_role(read: Callable[[Meters], int]) -> Read:
    return lambda model: {role: read(handle.meters) for role, handle in model.handles.items()}


def _by_feature(read: Callable[[Meters], Counter[str]]) -> Read:
    return lambda model: {
        (role, feature): read(handle.meters)[feature]
        for role, handle in model.handles.items()
        for feature in (handle.meta.spec.enabled if handle.meta else ())
    }


def _from_zero(counts: Counter[str], keys: Iterable[str]) -> dict[str, int]:
    """A series that first appears at 1 shows no increase, so each starts at 0."""
    return {key: counts[key] for key in keys}


def _paused(model: Served) -> dict[str, bool]:
    """A worker may be unable to tell Redis that it has paused, so its word counts too."""
    here = {role: bool(handle.paused) for role, handle in model.handles.items()}
    return here | dict.fromkeys(model.status.paused if model.status else (), True)


def _replicas(measure: Callable[[list[int]], int]) -> Callable[[Process], dict[str, int]]:
    return lambda process: {
        worker.role: measure([model.nbytes for model in worker.models.values() if model.replica])
        for worker in process.workers
    }


def _matching(process: Process) -> dict[str, int]:
    names, patterns = list(process.selection.models), process.selection.patterns
    return {pattern: sum(fnmatchcase(name, pattern) for name in names) for pattern in patterns}


# The gauges and counters that `status --json` has: the name, the key there, and the meaning.
_REPORTED_IN_OVERVIEW = {
    "rolling_accuracy": ("rolling_accuracy", "Test-then-train accuracy over the window."),
    "rolling_majority_accuracy": ("rolling_majority_accuracy", "Of the window's commonest label."),
    "model_events": ("events", "Events that the model holds."),
    "model_bytes": ("bytes", "Redis memory under the model's keys, streams included."),
    "deferred_events": ("deferred", "Events kept until their id's request is answered."),
    "coverage_ratio": ("coverage", "Share of the latest answers that were ok."),
    "ok_precision": ("precision", "Estimated share of the ok answers that are right."),
    "target_precision": ("target_precision", "The spec's precision."),
    "evicted_early_ids_total": ("evicted_early", "Ids dropped under max_ids before their label."),
}
_REPORTED_IN_DETAILS = {
    "ok_precision_low": ("precision_low", "The low end of the precision's 95% interval."),
    "ok_precision_high": ("precision_high", "The high end of the precision's 95% interval."),
    "probe_ratio": ("probe_share", "Share of the sure answers handed out as inconclusive."),
    "cutoff": ("cutoff", "The least probability of an ok answer, under a target precision."),
    "served_accuracy_ok": ("served_accuracy_ok", "Served accuracy of the ok answers."),
    "served_accuracy_inconclusive": ("served_accuracy_inconclusive", "And of the inconclusive."),
    "audit_return_ratio": ("audit_return_share", "Share of the recent audits that got a label."),
    "rolling_repeat_accuracy": ("rolling_repeat_accuracy", "Of repeating the label before."),
    "rolling_log_loss": ("rolling_log_loss", "Mean log loss over the window, in nats."),
    "served_accuracy": ("served_accuracy", "Accuracy of the latest answers that got a label."),
    "served_labelled_ratio": ("labelled_share", "Share of answers with an id that got a label."),
    "label_delay_seconds": ("label_delay_seconds", "Mean time from a request to its label."),
    "short_memory_ratio": ("short_memory_share", "Short memories' share of the blend: drift."),
    "model_cells": ("cells", "Counters that the model holds."),
    "model_ids": ("ids", "Ids that the model remembers."),
    "history_rows": ("history_rows", "Rows that the history keeps."),
    "history_complete": ("history_complete", "Whether those are all that the model has learned."),
    "held": ("held", "Whether a repair or an import makes events wait."),
    "dead_letters_held": ("dead", "Letters in the dead stream."),
    "served_total": ("served", "Answers served under an id, by all predictors."),
    "served_scored_total": ("served_scored", "Served answers that got their label."),
    "served_correct_total": ("served_correct", "Those of them that were right."),
    "audits_asked_total": ("audits_asked", "Answers marked for an audit."),
    "audits_returned_total": ("audits_returned", "Those of them that got a label."),
    "defaulted_total": ("defaulted", "Ids that got the default label."),
    "undone_total": ("undone", "Rows that undo took back."),
    "pruned_cells_total": ("pruned", "Counters removed under max_values."),
    "evicted_ids_total": ("evicted", "Ids dropped under remember or max_ids."),
}

PROCESS: list[Family[Process]] = [
    Family(
        "redis_up",
        "Whether Redis answered this scrape.",
        lambda p: p.redis_up if p.selection.patterns else None,
    ),
    Family("pattern_models", "Models that match each of its patterns.", _matching, ["pattern"]),
    Family(
        "streams_without_model",
        "Events streams that match a pattern, and whose model has not been created.",
        lambda p: len(p.selection.streams_without_model) if p.selection.patterns else None,
    ),
    Family("loaded_replicas", "Models that it holds in memory.", _replicas(len), ["role"]),
    Family("loaded_replica_bytes", "Their estimated size.", _replicas(sum), ["role"]),
]
OVERVIEW: list[Family[Served]] = [
    Family("redis_up", "Whether Redis answered this scrape.", lambda model: model.redis_up),
    Family("detailed", "Whether it has all its series here.", lambda model: model.detailed),
    Family("discovered", "1 if a pattern or --all found it.", lambda m: m.discovered or None),
    Family("paused", "Whether a fault has made a worker set it aside.", _paused, ["role"]),
    # From Redis. Every worker says the same, so take the `max`.
    *(
        Family(name, meaning, _report(key))
        for name, (key, meaning) in _REPORTED_IN_OVERVIEW.items()
    ),
    Family(
        "too_few_audits",
        "Whether under half of the recent audits got a label.",
        _status(lambda s: s.routing.too_few_audits if s.spec.audit else None),
    ),
    Family("rolling_rows", "Rows in the window so far.", _status(lambda s: s.rolling.rows)),
    Family(
        "backlog_entries",
        "Entries unread or pending.",
        _status(lambda s: {stream: b.unread + b.pending for stream, b in s.backlogs.items()}),
        ["stream"],
    ),
    Family(
        "backlog_age_seconds",
        "Age of the oldest entry that is unread or pending.",
        _status(lambda s: {stream: b.age_s for stream, b in s.backlogs.items()}),
        ["stream"],
    ),
    Family(
        "workers",
        "Workers heard from in the last five seconds.",
        _status(lambda s: {_ROLES[stream]: n for stream, n in s.workers.items()}),
        ["role"],
    ),
    # What this process has done. Over several, take the `sum`.
    Family(
        "scored_total",
        "Rows scored, then learned.",
        _of("trainer", lambda m: m.outcomes["learned"]),
    ),
    Family("correct_total", "Those that the model had right.", _of("trainer", lambda m: m.correct)),
    Family(
        "events_total",
        "Event rows, by what became of them.",
        _of("trainer", lambda m: _from_zero(m.outcomes, _EVENT_OUTCOMES)),
        ["outcome"],
    ),
    Family(
        "requests_total",
        "Requested rows, by status or dropped.",
        _of("predictor", lambda m: _from_zero(m.outcomes, [*STATUSES, "dropped"])),
        ["outcome"],
    ),
    Family(
        "request_seconds",
        "From a request's arrival to its answer.",
        _of("predictor", lambda m: m.seconds),
        is_histogram=True,
    ),
]
DETAILS: list[Family[Served]] = [
    # From Redis.
    *(Family(name, meaning, _report(key)) for name, (key, meaning) in _REPORTED_IN_DETAILS.items()),
    Family("history_span_seconds", "How far back it goes.", _status(lambda s: s.history_span_s)),
    Family(
        "unknown_fields_total",
        "Rows with a field that the spec lacks, by that field and the feature that it resembles.",
        _status(lambda s: {(f.name, f.nearest or ""): f.rows for f in s.unknown_fields}),
        ["field", "nearest"],
    ),
    Family("model_classes", "Classes that the model knows.", _status(lambda s: len(s.classes))),
    Family(
        "rolling_inconclusive_ratio",
        "Share of the window that was inconclusive.",
        _status(lambda s: s.rolling.inconclusive),
    ),
    *(
        Family(f"rolling_{name}", f"{meaning} over the window, by class.", read, ["class"])
        for name, meaning, read in [
            ("precision", "Precision", _by_class(lambda c, _: c.precision)),
            ("recall", "Recall", _by_class(lambda c, _: c.recall)),
            ("label_ratio", "Share of the labels", _by_class(lambda c, n: ratio(c.labelled, n))),
            ("answer_ratio", "Share of the answers", _by_class(lambda c, n: ratio(c.answered, n))),
        ]
    ),
    Family(
        "feature_weight",
        f"The learned weight of each of the first {_WEIGHT_SERIES} features.",
        _status(lambda s: dict(islice(s.weights.get("weights", {}).items(), _WEIGHT_SERIES))),
        ["feature"],
    ),
    Family(
        "prior_weight",
        "The learned weight of the prior.",
        _status(lambda s: s.weights.get("prior_weight")),
    ),
    Family(
        "member_weight",
        "Each member's weight in an adaptive model's blend.",
        _status(lambda s: {member.name: member.weight for member in s.members}),
        ["member"],
    ),
    Family(
        "member_log_loss",
        "Each member's recent log loss, in nats.",
        _status(lambda s: {member.name: member.log_loss for member in s.members}),
        ["member"],
    ),
    # What this process has done.
    Family(
        "dead_letters_total",
        "Dead letters, by kind of reason.",
        _of("trainer", lambda m: _from_zero(m.letters, get_args(Kind))),
        ["kind"],
    ),
    Family(
        "refused_commits_total",
        "Commits worked out afresh.",
        _of("trainer", lambda m: _from_zero(m.refusals, REFUSALS)),
        ["reason"],
    ),
    Family(
        "commit_seconds",
        "Time to send and store one commit.",
        _of("trainer", lambda m: m.seconds),
        is_histogram=True,
    ),
    Family(
        "answers_total",
        "Answers served, by class; empty for the rest.",
        _of("predictor", lambda m: dict(m.answers)),
        ["class"],
    ),
    Family(
        "rows_total",
        "Usable rows with features: the base of the missing and unseen rates.",
        _by_role(lambda m: m.rows),
        ["role"],
    ),
    Family(
        "missing_values_total",
        "Rows that lacked that feature.",
        _by_feature(lambda m: m.missing),
        ["role", "feature"],
    ),
    Family(
        "unseen_values_total",
        "Rows that held an unseen value.",
        _by_feature(lambda m: m.unseen),
        ["role", "feature"],
    ),
    Family(
        "ignored_fields_total",
        "Fields that the spec does not know.",
        _by_role(lambda m: m.ignored),
        ["role"],
    ),
    Family(
        "replica_reloads_total",
        "Times that the whole model was read again, after the first.",
        _by_role(lambda m: max(m.loads - 1, 0)),
        ["role"],
    ),
]
