"""Every metric family: its name after `tallybayes_`, its meaning, and its values at a scrape.

A name that ends in `_total` is a counter. The overview has all that the alerts need.
"""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, get_args

from prometheus_client import Histogram
from prometheus_client.core import Metric

from tallybayes.errors import Kind
from tallybayes.learning.outcomes import ratio
from tallybayes.learning.prediction import STATUSES
from tallybayes.store.commit import REFUSALS
from tallybayes.store.status import ModelStatus
from tallybayes_worker.runtime.handle import ModelHandle
from tallybayes_worker.runtime.meters import CLASS_SERIES
from tallybayes_worker.runtime.scheduler import Scheduler

# A family's name, with a number, a histogram, or numbers by their labels. None gives no sample.
Values = Iterator[tuple[str, Any]]

_EVENT_OUTCOMES = ("learned", "duplicate", "corrected", "withdrawn", "forgotten", "rejected")
_WEIGHT_SERIES = 50
_OVERVIEW_BUCKETS = ("0.25", "+Inf")  # the alert on slow answers reads these
_HISTOGRAMS = ("request_seconds", "commit_seconds")

# The gauges and counters that `status --json` has: the name, the key there, and the meaning.
_REPORTED_IN_OVERVIEW = {
    "rolling_accuracy": ("rolling_accuracy", "Test-then-train accuracy over the window."),
    "rolling_majority_accuracy": ("rolling_majority_accuracy", "Of the window's commonest label."),
    "model_events": ("events", "Events that the model holds."),
    "model_bytes": ("bytes", "Redis memory under the model's keys, streams included."),
    "deferred_events": ("deferred", "Events kept until their id's request is answered."),
    "parent_down": ("parent_down", "Whether it answers alone, though its spec names a parent."),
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
    "micro_f1": ("micro_f1", "F1 over all the tags of the window."),
    "macro_f1": ("macro_f1", "The mean of each tag's F1 over the window."),
    "rolling_log_loss": ("rolling_log_loss", "Mean log loss over the window, in nats."),
    "served_accuracy": ("served_accuracy", "Accuracy of the latest answers that got a label."),
    "served_labelled_ratio": ("labelled_share", "Share of answers with an id that got a label."),
    "label_delay_seconds": ("label_delay_seconds", "Mean time from a request to its label."),
    "short_memory_ratio": ("short_memory_share", "Short memories' share of the blend: drift."),
    "model_cells": ("cells", "Counters that the model holds."),
    "model_ids": ("ids", "Ids that the model remembers."),
    "review_waiting": ("review_waiting", "Rows in the review queue."),
    "review_age_seconds": ("review_age_seconds", "How long the oldest of them has waited."),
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
_REPORTED = _REPORTED_IN_OVERVIEW | _REPORTED_IN_DETAILS

# The others: the name, then the meaning and any labels beside `model`.
_COMPUTED = {
    "redis_up": ["Whether Redis answered this scrape."],
    "pattern_models": ["Models that match each of its patterns.", "pattern"],
    "streams_without_model": ["Events streams that match a pattern, and have no model yet."],
    "loaded_replicas": ["Models that it holds in memory.", "role"],
    "loaded_replica_bytes": ["Their estimated size.", "role"],
    "detailed": ["Whether it has all its series here."],
    "discovered": ["1 if a pattern or --all found it."],
    "paused": ["Whether a fault has made a worker set it aside.", "role"],
    # From Redis.
    "too_few_audits": ["Whether under half of the recent audits got a label."],
    "rolling_rows": ["Rows in the window so far."],
    "backlog_entries": ["Entries unread or pending.", "stream"],
    "backlog_age_seconds": ["Age of the oldest entry that is unread or pending.", "stream"],
    "workers": ["Workers heard from in the last five seconds.", "role"],
    "history_span_seconds": ["How far back it goes."],
    "unknown_fields_total": ["Rows with a field that the spec lacks.", "field", "nearest"],
    "model_classes": ["Classes that the model knows."],
    "rolling_inconclusive_ratio": ["Share of the window that was inconclusive."],
    "rolling_precision": ["Precision over the window, by class.", "class"],
    "rolling_recall": ["Recall over the window, by class.", "class"],
    "rolling_label_ratio": ["Share of the labels over the window, by class.", "class"],
    "rolling_answer_ratio": ["Share of the answers over the window, by class.", "class"],
    "feature_weight": [f"The learned weights of the first {_WEIGHT_SERIES} features.", "feature"],
    "prior_weight": ["The learned weight of the prior."],
    "member_weight": ["Each member's weight in an adaptive model's blend.", "member"],
    "member_log_loss": ["Each member's recent log loss, in nats.", "member"],
    # What this process has done.
    "scored_total": ["Rows scored, then learned."],
    "correct_total": ["Those that the model had right."],
    "events_total": ["Event rows, by what became of them.", "outcome"],
    "requests_total": ["Requested rows, by status or dropped.", "outcome"],
    "request_seconds": ["From a request's arrival to its answer."],
    "dead_letters_total": ["Dead letters, by kind of reason.", "kind"],
    "refused_commits_total": ["Commits worked out afresh.", "reason"],
    "commit_seconds": ["Time to send and store one commit."],
    "answers_total": ["Answers served, by class; empty for the rest.", "class"],
    "rows_total": ["Usable rows with features: the base of the missing and unseen rates.", "role"],
    "missing_values_total": ["Rows that lacked that feature.", "role", "feature"],
    "unseen_values_total": ["Rows that held an unseen value.", "role", "feature"],
    "ignored_fields_total": ["Fields that the spec does not know.", "role"],
    "replica_reloads_total": ["Loads of the whole model after the first.", "role"],
}
_FAMILIES = {name: [meaning] for name, (_, meaning) in _REPORTED.items()} | _COMPUTED


class Scrape:
    """It declares every family, even one that gets no sample."""

    def __init__(self) -> None:
        self.metrics: dict[str, Metric] = {}
        for name, (meaning, *_) in _FAMILIES.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            kind = "histogram" if name in _HISTOGRAMS else kind
            self.metrics[name] = Metric(f"tallybayes_{name}".removesuffix("_total"), meaning, kind)

    def add(self, values: Values, model: str = "", detailed: bool = True) -> None:
        of_model = {"model": model} if model else {}
        for family, found in values:
            add, name = self.metrics[family].add_sample, f"tallybayes_{family}"
            if isinstance(found, Histogram):
                for part, bucket, value, *_ in next(iter(found.collect())).samples:
                    suffix, bound = part[part.rindex("_") :], bucket.get("le", "+Inf")
                    if suffix != "_created" and (detailed or bound in _OVERVIEW_BUCKETS):
                        add(name + suffix, of_model | bucket, value)
                continue
            for key, value in found.items() if isinstance(found, Mapping) else [((), found)]:
                if value is not None:
                    labels = [key] if isinstance(key, str) else key
                    named = dict(zip(_FAMILIES[family][1:], labels, strict=True))
                    add(name, of_model | named, float(value))


def of_process(workers: Sequence[Scheduler], redis_up: bool) -> Values:
    for worker in workers:
        sizes = [model.nbytes for model in worker.models.values() if model.replica]
        yield "loaded_replicas", {worker.role: len(sizes)}
        yield "loaded_replica_bytes", {worker.role: sum(sizes)}
    if (selection := workers[0].selection).patterns:
        yield "redis_up", redis_up
        yield "streams_without_model", len(selection.streams_without_model)
    for pattern in selection.patterns:
        yield "pattern_models", {pattern: sum(fnmatchcase(m, pattern) for m in selection.models)}


def of_status(status: ModelStatus, detailed: bool) -> Values:
    """Every worker says the same, so take the `max`."""
    report, rolling = status.to_dict(), status.rolling
    for name, (key, _) in (_REPORTED if detailed else _REPORTED_IN_OVERVIEW).items():
        withdrawn = status.stats[f"withdrawn_{key}"]  # added back, since a counter must not fall
        yield name, report[key] + withdrawn if withdrawn else report.get(key)
    yield "too_few_audits", report["too_few_audits"] if status.spec.audit else None
    yield "rolling_rows", rolling.rows
    yield "workers", {"trainer": report["trainers"], "predictor": report["predictors"]}
    for stream, backlog in status.backlogs.items():
        yield "backlog_entries", {stream: backlog.unread + backlog.pending}
        yield "backlog_age_seconds", {stream: backlog.age_s}
    if not detailed:
        return
    yield "history_span_seconds", status.history_span_s
    yield "unknown_fields_total", {(f.name, f.nearest or ""): f.rows for f in status.unknown_fields}
    yield "model_classes", len(status.classes)
    yield "rolling_inconclusive_ratio", rolling.inconclusive
    for label in sorted(status.classes, key=lambda label: -status.classes[label])[:CLASS_SERIES]:
        name, quality = status.names[label], rolling.classes[label]
        yield "rolling_precision", {name: quality.precision}
        yield "rolling_recall", {name: quality.recall}
        yield "rolling_label_ratio", {name: ratio(quality.labelled, rolling.rows)}
        yield "rolling_answer_ratio", {name: ratio(quality.answered, rolling.rows)}
    yield "feature_weight", dict(islice(status.weights.get("weights", {}).items(), _WEIGHT_SERIES))
    yield "prior_weight", status.weights.get("prior_weight")
    yield "member_weight", {member.name: member.weight for member in status.members}
    yield "member_log_loss", {member.name: member.log_loss for member in status.members}


def of_worker(role: str, model: ModelHandle, detailed: bool) -> Values:
    """What one role of this process has done. Over several processes, take the `sum`.

    A series that first appears at 1 shows no increase, so each that can be foreseen starts at 0.
    """
    meters, outcomes = model.meters, model.meters.outcomes
    if role == "trainer":
        yield "scored_total", outcomes["learned"]
        yield "correct_total", meters.correct
        yield "events_total", {name: outcomes[name] for name in _EVENT_OUTCOMES}
    else:
        yield "requests_total", {name: outcomes[name] for name in [*STATUSES, "dropped"]}
        yield "request_seconds", meters.seconds
    if not detailed:
        return
    if role == "trainer":
        yield "dead_letters_total", {kind: meters.letters[kind] for kind in get_args(Kind)}
        yield "refused_commits_total", {reason: meters.refusals[reason] for reason in REFUSALS}
        yield "commit_seconds", meters.seconds
    else:
        yield "answers_total", dict(meters.answers)
    yield "rows_total", {role: meters.rows}
    yield "ignored_fields_total", {role: meters.ignored}
    yield "replica_reloads_total", {role: max(meters.loads - 1, 0)}
    features = model.meta.spec.enabled if model.meta else ()
    yield "missing_values_total", {(role, name): meters.missing[name] for name in features}
    yield "unseen_values_total", {(role, name): meters.unseen[name] for name in features}
