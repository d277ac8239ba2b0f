"""Under a backlog, a trainer's next entries are read in the same round trip as its commit."""

from typing import Any

from tallybayes.store.script import Command
from tallybayes.store.streams import read_entries
from tallybayes_worker.runtime.handle import ModelHandle

_SURVEY_HOLDS_S = 0.5


class ReadAhead:
    """Each read is followed by a survey of the next entries' size, so the next can be a plain one.

    Where a survey cannot tell, it is the slower read that bounds itself.
    """

    def __init__(self, model: ModelHandle) -> None:
        self._model = model
        self._safe_count, self._safe_until, self._reads_then = 0, 0.0, 0
        self._is_plain = False

    def commands(self, done: int) -> list[Command]:
        """To follow the commit of the first `done` entries. `receive` takes the replies."""
        model, consumer = self._model, self._model.consumer
        if model.draining or not (wanted := model.buffer.room(model.batch_size, done)):
            return []
        survey = consumer.survey(2 * model.batch_size)
        is_fresh = self._reads_then == model.buffer.reads and model.clock.now() < self._safe_until
        safe = min(self._safe_count if is_fresh else model.store.link.run(survey), wanted)
        self._is_plain = safe > 0
        read = (
            read_entries([consumer], count=safe)
            if safe
            else consumer.read_new(min(wanted, model.max_batch))
        )
        return [read, survey]

    def receive(self, reply: Any, safe_count: int) -> None:
        model = self._model
        if self._is_plain:
            model.receive(reply[0][1] if reply else [], more=bool(reply))
        else:
            model.receive(*reply)
        self._safe_count, self._reads_then = safe_count, model.buffer.reads
        self._safe_until = model.clock.now() + _SURVEY_HOLDS_S
