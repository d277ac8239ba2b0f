"""Working out the next batch while Redis stores the last one, so that neither waits for the other.

It rests on guesses: that the commit is accepted, that no other trainer's comes between, and that
the next ids are new. Each is checked afterwards, and a wrong one costs only the work. A guess is
made only if it would have been right for the batch before.
"""

from collections.abc import Callable
from contextlib import suppress

from tallybayes.store.replica import Replica
from tallybayes.wire.entries import Message
from tallybayes_worker.handlers.id_settlement import ids_are_new
from tallybayes_worker.handlers.training_batch import TrainingBatch
from tallybayes_worker.runtime.handle import ModelHandle


class Lookahead:
    def __init__(
        self, model: ModelHandle, work_out: Callable[[list[Message]], TrainingBatch]
    ) -> None:
        self._model, self._work_out = model, work_out
        self._next: tuple[Replica, str, TrainingBatch] | None = None  # with the head that it needs
        self._changes_then = 0

    def during(self, committing: TrainingBatch) -> None:
        model, replica, change = self._model, self._model.replica, committing.commit
        assert replica
        is_alone, self._changes_then = replica.changes <= self._changes_then + 1, replica.changes
        messages, _ = model.buffer.batch(model.batch_size, len(change.entries))
        # A few entries had better wait for those that are being read.
        too_few = model.buffer.is_behind and 4 * len(messages) < len(committing.messages)
        if messages and is_alone and committing.only_adds and not too_few:
            replica.anticipate(change.token, change.update.added)
            with suppress(Exception):  # it will be raised again, where it can be blamed on a row
                self._next = replica, change.token, self._work_out(messages)

    def take(self, messages: list[Message]) -> TrainingBatch | None:
        """The batch for those messages, or for the first of them, if the guesses were right."""
        if not self._next:
            return None
        (replica, head, batch), self._next = self._next, None
        is_right = (
            replica is self._model.replica
            and replica.head == head
            and batch.messages == messages[: len(batch.messages)]
            and ids_are_new(batch, self._model)
        )
        return batch if is_right else None
