"""`/metrics` and `/healthz`. docs/metrics.md lists every metric.

A scrape has an overview of every model, with all that the alerts need, and the details of a few.
Names are given without `tallybayes_`, and one that ends in `_total` is a counter.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from http.server import ThreadingHTTPServer
from itertools import islice
from socket import AF_INET, AF_INET6
from time import monotonic
from typing import Any, get_args

from prometheus_client import Histogram, MetricsHandler
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from tallybayes.errors import Kind, NoSuchModel, SetupError, TallybayesError, Unavailable
from tallybayes.learning.outcomes import ratio
from tallybayes.learning.prediction import STATUSES
from tallybayes.store import catalog
from tallybayes.store.commit import REFUSALS
from tallybayes.store.database import Store
from tallybayes.store.status import ModelStatus, read_statuses
from tallybayes_worker.runtime.faults import log
from tallybayes_worker.runtime.handle import ModelHandle
from tallybayes_worker.runtime.meters import CLASS_SERIES, EVENT_OUTCOMES
from tallybayes_worker.runtime.scheduler import Scheduler

DEFAULT_PORTS = range(9464, 9484)  # the first that is free
STUCK_AFTER_S = 30.0
DETAILED_MODELS = 20

_KEEPS_DETAILS_S = 600.0  # after its last use, so that a busy model's graphs have no gaps
_PATIENCE_S = 2.0  # and as much again for each thousand models
_NO_MODEL = ""  # stands for the server as a whole
_WEIGHT_SERIES = 50
_OVERVIEW_BUCKETS = ("0.25", "+Inf")  # the alert on slow answers reads these
_HISTOGRAMS = ("request_seconds", "commit_seconds")

# A family's name, with a number, a histogram, or numbers by their labels. None gives no sample.
Values = Iterator[tuple[str, Any]]
Reading = Mapping[str, ModelStatus | TallybayesError]  # by model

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


@contextmanager
def serving(workers: Sequence[Scheduler], host: str, port: int | None) -> Iterator[None]:
    if port == 0:
        yield
        return
    with _bind(host, DEFAULT_PORTS if port is None else [port], workers) as server:
        log.info("metrics are at http://%s:%d/metrics", host, server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.25], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _bind(host: str, ports: Sequence[int], workers: Sequence[Scheduler]) -> ThreadingHTTPServer:
    class Handler(MetricsHandler):
        registry, timeout = WorkerCollector(workers), 10
        error_content_type, error_message_format = "text/plain", "%(explain)s\n"

        def do_GET(self) -> None:  # noqa: N802
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif path != "/healthz":
                self.send_error(404, explain="try /metrics or /healthz")
            # A loop that waits for Redis keeps turning, and so is not stuck.
            elif stuck := [w.role for w in workers if monotonic() > w.beat + STUCK_AFTER_S]:
                self.send_error(503, explain=f"stuck: {', '.join(stuck)}")
            else:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"ok\n")

    class Server(ThreadingHTTPServer):
        address_family = AF_INET6 if ":" in host else AF_INET

        def handle_error(self, *_: object) -> None:
            """A scraper that hangs up is not worth a traceback."""

    for port in ports:
        try:
            return Server((host, port), Handler)
        except OSError as error:
            cause = error.strerror
    raise SetupError(
        f"cannot serve metrics on {host}:{ports[0]}: {cause}; choose a --metrics-port (0 for none)"
    )


class WorkerCollector(Collector):
    def __init__(self, workers: Sequence[Scheduler], most_detailed: int = DETAILED_MODELS) -> None:
        self._workers, self._selection, self._room = workers, workers[0].selection, most_detailed
        self._detailed: set[str] = set()
        self._reader = ThreadPoolExecutor(1)
        self._reading: Future[Reading] | None = None

    def collect(self) -> list[Metric]:
        """It declares every family, even one that gets no sample."""
        models: dict[str, list[ModelHandle]] = defaultdict(list)
        for worker in self._workers:
            for name, model in worker.models.items():
                models[name].append(model)
        ranked = sorted(models, key=lambda name: self._rank(name, models[name]))
        self._detailed = detailed = set(ranked[: self._room])
        reading, metrics = self._read(list(models)), {name: _family(name) for name in _FAMILIES}
        _add(metrics, self._of_process(redis_up=_NO_MODEL not in reading), _NO_MODEL, detailed=True)
        for name in sorted(models.keys() & reading.keys()):
            values = _of_model(models[name], reading[name], name in detailed)
            _add(metrics, values, name, name in detailed)
        return list(metrics.values())

    def _rank(self, name: str, roles: list[ModelHandle]) -> tuple[bool, bool, float, str]:
        """Named models first; then those that have details and are in use; then the latest used."""
        used_at = max(model.used_at for model in roles)
        keeps = name in self._detailed and monotonic() < used_at + _KEEPS_DETAILS_S
        return name not in self._selection.names, not keeps, -used_at, name

    def _read(self, names: list[str]) -> Reading:
        """A Redis that hangs must not make the scrape time out, nor readings pile up."""
        if self._reading is None or self._reading.done():
            self._reading = self._reader.submit(self._read_now, names)
        with suppress(TimeoutError):
            return self._reading.result(_PATIENCE_S * (1 + len(names) / 1000))
        return dict.fromkeys([_NO_MODEL, *names], Unavailable("it did not answer in time"))

    def _read_now(self, names: list[str]) -> Reading:
        database = self._workers[0].database
        reading = read_statuses([Store(database, n) for n in names], exact=len(names) <= self._room)
        try:
            if self._selection.patterns:
                catalog.registered(database)
        except TallybayesError as error:
            reading[_NO_MODEL] = error
        return reading

    def _of_process(self, redis_up: bool) -> Values:
        for worker in self._workers:
            sizes = [model.nbytes for model in worker.models.values() if model.replica]
            yield "loaded_replicas", {worker.role: len(sizes)}
            yield "loaded_replica_bytes", {worker.role: sum(sizes)}
        if patterns := self._selection.patterns:
            names = self._selection.models
            yield "redis_up", redis_up
            yield "streams_without_model", len(self._selection.streams_without_model)
            yield "pattern_models", {p: sum(fnmatchcase(n, p) for n in names) for p in patterns}


def _family(name: str) -> Metric:
    kind = "histogram" if name in _HISTOGRAMS else "counter" if name.endswith("_total") else "gauge"
    return Metric(f"tallybayes_{name}".removesuffix("_total"), _FAMILIES[name][0], kind)


def _add(metrics: dict[str, Metric], values: Values, model: str, detailed: bool) -> None:
    labels = {"model": model} if model else {}
    for family, found in values:
        add, name = metrics[family].add_sample, f"tallybayes_{family}"
        _, *label_names = _FAMILIES[family]
        if isinstance(found, Histogram):
            for part, bucket, value, *_ in next(iter(found.collect())).samples:
                suffix, bound = part[part.rindex("_") :], bucket.get("le", "+Inf")
                if suffix != "_created" and (detailed or bound in _OVERVIEW_BUCKETS):
                    add(name + suffix, labels | bucket, value)
            continue
        for key, value in found.items() if isinstance(found, Mapping) else [((), found)]:
            if value is not None:
                keys = [key] if isinstance(key, str) else key
                add(name, labels | dict(zip(label_names, keys, strict=True)), float(value))


def _of_model(roles: list[ModelHandle], status: object, detailed: bool) -> Values:
    paused = {model.role: bool(model.paused) for model in roles}
    # A model that is absent, or paused because it cannot be read, is not Redis's fault.
    is_unreadable = any(paused.values()) and not isinstance(status, Unavailable)
    yield "redis_up", is_unreadable or isinstance(status, ModelStatus | NoSuchModel)
    yield "detailed", detailed
    yield "discovered", roles[0].name not in roles[0].selection.names or None
    if isinstance(status, ModelStatus):
        yield from _of_status(status, detailed)
        paused |= dict.fromkeys(status.paused, True)
    yield "paused", paused  # a worker may be unable to tell Redis, so its word counts too
    for model in roles:
        yield from _of_worker(model, detailed)


def _of_status(status: ModelStatus, detailed: bool) -> Values:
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


def _of_worker(model: ModelHandle, detailed: bool) -> Values:
    """What one role of this process has done. Over several processes, take the `sum`.

    A series that first appears at 1 shows no increase, so each that can be foreseen starts at 0.
    """
    role, meters, outcomes = model.role, model.meters, model.meters.outcomes
    if role == "trainer":
        yield "scored_total", outcomes["learned"]
        yield "correct_total", meters.correct
        yield "events_total", {name: outcomes[name] for name in EVENT_OUTCOMES}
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
