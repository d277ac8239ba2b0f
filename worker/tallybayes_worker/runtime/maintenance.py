"""Each model's regular chores, paced so that their cost does not grow with the number of models."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from tallybayes.errors import TallybayesError
from tallybayes.store import streams as preflight
from tallybayes.store.address import Node
from tallybayes.store.catalog import read_meta
from tallybayes.store.database import Database
from tallybayes.store.streams import Chores, MaintenanceReport
from tallybayes_worker.runtime import reader as reading
from tallybayes_worker.runtime.handle import ModelHandle
from tallybayes_worker.runtime.settings import Clock, Tuning

_MOST_AT_ONCE = 50  # models, so that a request never waits for a thousand


class Maintenance:
    def __init__(self, database: Database, tuning: Tuning, clock: Clock) -> None:
        self._database = database
        self._tuning = tuning
        self._clock = clock
        self._full: dict[Node, tuple[bool, float]] = {}  # with when to look again

    def run(self, models: Collection[ModelHandle], on_fault: reading.OnFault) -> list[ModelHandle]:
        """Maintain some of those that are due, and return them."""
        now, tuning = self._clock.now(), self._tuning
        interval = max(tuning.maintenance_s, (len(models) - 1) / tuning.maintenance_per_s)
        due = [m for m in models if m.maintain_at <= now and m.resume_at <= now][:_MOST_AT_ONCE]
        calls = reading.deliveries(due)
        for model in due:
            try:
                model.meta = model.meta or read_meta(model.store)
                command = model.consumer.maintenance(
                    model.meta.spec, model.meta.revision, self._chores(model, interval)
                )
            except Exception as error:
                on_fault(model, error)
            else:
                calls.append(reading.Call([model], [command], partial(self._note, model, interval)))
        reading.run_calls(self._database, calls, on_fault)
        return due

    def _chores(self, model: ModelHandle, interval: float) -> Chores:
        settings, tuning = model.settings, self._tuning
        return Chores(
            reclaim_ms=int(settings.reclaim_after * 1000),
            retain_ms=0 if self._is_nearly_full(model) else int(settings.retain * 1000),
            lease_ms=int((tuning.longest_pause_s if model.paused else max(interval - 1, 0)) * 1000),
            dead_after_ms=int(tuning.dead_after_s * 1000),
            claim=0 if model.paused else 1000,
        )

    def _note(self, model: ModelHandle, interval: float, reply: Any) -> None:
        if reply is None:
            model.meta = None
            raise model.store.absent()
        report, now = MaintenanceReport(*reply), self._clock.now()
        model.set_time(report.now_ms)
        model.deferred, model.is_maintained = report.deferred, True
        model.defaults_due = bool(report.defaults_due)
        model.maintain_at = now + (0 if report.claimed > 100 else interval)
        if model.meta and model.meta.revision != report.revision.decode():
            model.meta = read_meta(model.store)
        if model.replica and model.replica.head != report.head.decode():
            model.changed_at = now
        model.nbytes = model.classifier.nbytes if model.replica else 0
        if report.claimed or report.mended:
            model.buffer.recover()

    def _is_nearly_full(self, model: ModelHandle) -> bool:
        """Then acknowledged entries must go at once, or no new request could be added."""
        node, now = model.store.link.node, self._clock.now()
        full, look_at = self._full.get(node, (False, 0.0))
        if now >= look_at:
            look_at = now + self._tuning.maintenance_s / 2
            with suppress(TallybayesError):
                info = preflight.read_info(model.store.link, "memory")
                full, look_at = preflight.is_nearly_full(info), look_at if info else float("inf")
            self._full[node] = full, look_at
        return full


# Which replicas stay in memory: the most recently used, within a budget.


def unload_surplus(models: Iterable[ModelHandle], room: float, after_s: float, now: float) -> None:
    """A model that has entries at hand stays, and so does the latest, however large it is."""
    loaded = sorted((m for m in models if m.replica), key=lambda model: -model.used_at)
    for rank, model in enumerate(loaded):
        room -= model.nbytes
        unwanted = now > model.used_at + after_s or (room < 0 and rank > 0)
        if unwanted and not model.buffer.entries:
            room += model.nbytes
            model.unload()
