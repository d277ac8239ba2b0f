"""From events to the commit that stores them: screen, score, sum, and write the dead letters."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import Batch, Ints
from tallybayes.data.schema import RawColumns, Schema
from tallybayes.errors import InputError
from tallybayes.learning.admission import Admission
from tallybayes.learning.classifier import Classifier
from tallybayes.store.commit import DEAD_LETTERS, Commit
from tallybayes.wire.dead_letters import DeadLetter
from tallybayes.wire.entries import Message, parse_messages


class TrainingBatch:
    """Some events, read against one state of the model."""

    def __init__(self, messages: list[Message], schema: Schema, classifier: Classifier) -> None:
        self.messages = messages
        self.commit = Commit([message.id for message in messages])
        self.kinds = Counter[str]()  # of the reasons for rejecting
        self.sent: list[RawColumns] = []

        parsed, admission = parse_messages(messages, schema, self.sent), Admission(classifier)
        if schema.spec.id_field:  # whether a row may add a class is known only once its id is
            forgets = np.repeat([m.forget for m in messages], self._sizes).astype(bool)
            usable = admission.complete(parsed, exempt=forgets)
        else:
            usable = admission.screen(parsed)
        self.rows: Batch = parsed.batch.where(usable)
        self.positions = np.flatnonzero(usable)  # of those rows among all
        self._rejected = parsed.rejected

    @property
    def messages_of_rows(self) -> Ints:
        """For each usable row, the position of its message."""
        return np.arange(len(self.messages)).repeat(self._sizes).take(self.positions)

    def owners(self, rows: list[int]) -> list[tuple[int, int]]:
        """For each of those usable rows, its message and its position there."""
        return self._locate(self.positions[rows].tolist())

    def reject(self, reasons: dict[int, InputError]) -> None:
        self._rejected.update({int(self.positions[row]): e for row, e in reasons.items()})

    def conclude(self, schema: Schema) -> None:
        """Once the commit has its update: add the dead letters and the totals."""
        self._write_letters()
        change, outcomes = self.commit, self.commit.update.outcomes
        change.stats.update(scored=len(outcomes), correct=int(outcomes["correct"].sum()))

    @property
    def _sizes(self) -> list[int]:
        return [len(message.rows) for message in self.messages]

    def _write_letters(self) -> None:
        rows = sorted(self._rejected)
        faults = [(at, -1, m.error) for at, m in enumerate(self.messages) if m.error]
        faults += [
            (*owner, self._rejected[row])
            for owner, row in zip(self._locate(rows), rows, strict=True)
        ]
        self.kinds.update(error.kind for _, _, error in faults)
        self.commit.stats["rejected"] = len(faults)
        kept = sorted(faults, key=lambda fault: fault[:2])[-DEAD_LETTERS:]
        # A packed column can repeat one long value in every row.
        room = 2 * limits.ENTRY_BYTES // max(len(kept), 1)
        self.commit.letters = [
            DeadLetter.of(self.messages[at], error, None if row < 0 else row, room)
            for at, row, error in kept
        ]

    def _locate(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        if not rows:
            return []
        starts = [0, *accumulate(self._sizes)]
        owners = (np.searchsorted(starts, rows, side="right") - 1).tolist()
        return [(at, row - starts[at]) for at, row in zip(owners, rows, strict=True)]
