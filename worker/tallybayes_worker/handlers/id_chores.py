"""Events that come from no entry: deferred ones that are tried again, and default labels."""

import math
from collections.abc import Callable

from tallybayes.spec import LABEL_ALIAS, Spec, seconds
from tallybayes.store.rows import ids_due, oldest_deferred
from tallybayes.store.streams import Backlog
from tallybayes.wire.entries import Message, sent_ms
from tallybayes_worker.handlers.id_settlement import Origin
from tallybayes_worker.handlers.waiting_requests import WaitingRequests
from tallybayes_worker.runtime.faults import Backoff
from tallybayes_worker.runtime.handle import ModelHandle

_PAGE = 200

Learn = Callable[[list[Message], Origin], int]  # commits them, and says how many took effect


class IdChores:
    def __init__(self, model: ModelHandle, requests: WaitingRequests, learn: Learn) -> None:
        self._model = model
        self._requests = requests
        self._learn = learn
        self.deferred, self.defaults_due = 0, False
        self._retry_at = 0.0
        self._backoff = Backoff(0.005, 0.25)

    @property
    def due_at(self) -> float:
        return 0.0 if self.defaults_due else self._retry_at if self.deferred else math.inf

    def do(self, spec: Spec) -> int:
        """At most one commit. Returns how many events it dealt with."""
        if self.deferred and self._model.clock.now() >= self._retry_at:
            return self._retry_deferred(spec)
        return self._give_defaults(spec) if self.defaults_due else 0

    def _retry_deferred(self, spec: Spec) -> int:
        model, progress, done = self._model, self._requests.progress, 0
        self._requests.refresh(spec)
        if events := oldest_deferred(model.store, _PAGE):
            retried = {(event.entry, event.row): event for event in events}
            done = self._learn([event.as_message() for event in events], Origin(retried=retried))
        else:
            self.deferred = 0
        if done or progress != self._requests.progress:
            self._backoff.reset()
        self._retry_at = model.clock.now() + (0 if done else self._backoff.delay())
        return done

    def _give_defaults(self, spec: Spec) -> int:
        model = self._model
        self.defaults_due = False
        if not spec.default_after:
            return 0
        # A label that was sent in time may still be among the unlearned events.
        events = Backlog.read(model.store, "events")
        now_ms = (events.oldest and sent_ms(events.oldest, events.now_ms)) or events.now_ms
        ids, more = ids_due(model.store, now_ms - 1000 * seconds(spec.default_after), _PAGE)
        rows = [{spec.id_field: id, LABEL_ALIAS: spec.default_label} for id in ids]
        message = Message(b"%d-0" % events.now_ms, [], rows, shape="array")
        done = self._learn([message], Origin(by_default=True)) if rows else 0
        self.defaults_due = more or done < len(rows)
        return done
