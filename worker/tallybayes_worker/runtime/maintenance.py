"""Visiting each model, and unloading replicas, at a cost that does not grow with their number.

A visit is `maintenance.lua`: a heartbeat, mending the group, claiming stale entries and trimming.
"""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from tallybayes.errors import TallybayesError
from tallybayes.store.address import Node
from tallybayes.store.database import Database
from tallybayes.store.streams import MaintenanceReport, VisitOptions, is_nearly_full, read_info
from tallybayes_worker.runtime.handle import ModelHandle, State
from tallybayes_worker.runtime.reader import Call, OnFault, deliveries, run_calls
from tallybayes_worker.runtime.settings import Clock, Tuning

_MOST_AT_ONCE = 50  # models, so that a request never waits for a thousand
_MOST_CLAIMED = 1000

OnReport = Callable[[ModelHandle, MaintenanceReport], None]


class Maintenance:
    def __init__(
        self, database: Database, tuning: Tuning, clock: Clock, room: float, unload_after_s: float
    ) -> None:
        self.due_at = 0.0
        self._database, self._tuning, self._clock = database, tuning, clock
        self._room, self._unload_after_s, self._unload_at = room, unload_after_s, 0.0
        self._full: dict[Node, tuple[bool, float]] = {}  # with when to look again

    def visit(
        self, models: Collection[ModelHandle], on_report: OnReport, on_fault: OnFault
    ) -> None:
        """Visit some of those that are due."""
        now, tuning = self._clock.now(), self._tuning
        interval = max(tuning.maintenance_s, (len(models) - 1) / tuning.maintenance_per_s)
        due = [m for m in models if m.visit_at <= now][:_MOST_AT_ONCE]

        def take(model: ModelHandle, reply: Any) -> None:
            on_report(model, model.visited(reply, interval))

        calls = deliveries(due)
        for model in due:
            try:
                command = model.visit(self._options(model, interval))
            except Exception as error:
                on_fault(model, error)
            else:
                calls.append(Call([model], [command], partial(take, model)))
        run_calls(self._database, calls, on_fault)
        due_at = min((m.visit_at for m in models), default=now + 1)
        # Those that are nearly due can wait for each other.
        self.due_at = due_at if due_at <= now else max(due_at, now + tuning.maintenance_s / 10)

    def hasten(self, to: float) -> None:
        self.due_at = min(self.due_at, to)

    def unload_surplus(self, models: Collection[ModelHandle]) -> None:
        """Keep the most recently used replicas, within the budget.

        A model that has entries at hand stays, and so does the latest, however large it is.
        """
        if (now := self._clock.now()) < self._unload_at:
            return
        self._unload_at, room = now + self._tuning.maintenance_s / 2, self._room
        loaded = sorted((m for m in models if m.replica), key=lambda model: -model.used_at)
        for rank, model in enumerate(loaded):
            is_too_large = rank > 0 and model.nbytes > room
            unwanted = is_too_large or now > model.used_at + self._unload_after_s
            if unwanted and not model.buffer.entries:
                model.unload()
            else:
                room -= model.nbytes

    def _options(self, model: ModelHandle, interval: float) -> VisitOptions:
        settings, tuning = model.settings, self._tuning
        is_full = self._is_nearly_full(model)
        return VisitOptions(
            reclaim_ms=int(settings.reclaim_after * 1000),
            # It could claim the batch that is in slices, which would then start again.
            claim=0 if model.paused or model.state is State.SLICING else _MOST_CLAIMED,
            retain_ms=0 if is_full else int(settings.retain * 1000),
            lease_ms=int((tuning.longest_pause_s if model.paused else max(interval - 1, 0)) * 1000),
            dead_after_ms=int(tuning.dead_after_s * 1000),
            log_bytes=0 if is_full else tuning.log_bytes,
            # A short log makes loading quick, and an idle trainer has the time to fold it.
            log_share=0.5 if model.is_following(self._clock.now()) else 0.05,
            log_grace_ms=int(tuning.log_grace_s * 1000),
            erase_after_ms=int(tuning.erase_after_s * 1000),
        )

    def _is_nearly_full(self, model: ModelHandle) -> bool:
        """Then acknowledged entries must go at once, or no new request could be added."""
        node, now = model.store.link.node, self._clock.now()
        full, look_at = self._full.get(node, (False, 0.0))
        if now >= look_at:
            look_at = now + self._tuning.maintenance_s / 2
            with suppress(TallybayesError):
                info = read_info(model.store.link, "memory")
                full, look_at = is_nearly_full(info), look_at if info else math.inf
            self._full[node] = full, look_at
        return full
