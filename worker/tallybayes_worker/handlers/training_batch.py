"""From events to the commit that stores them: screen, score, sum, and write the dead letters."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tallybayes import limits
from tallybayes.data.columns import Bags, Batch, DictionaryColumn, Ints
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
        self.only_adds = True  # its ids are new, and nothing is taken back

        parsed, admission = parse_messages(messages, schema, self.sent), Admission(classifier)
        if schema.spec.id_field:  # whether a row may add a class is known only once its id is
            forgets = np.repeat([m.forget for m in messages], self._sizes).astype(bool)
            usable = admission.complete(parsed, exempt=forgets)
        else:
            usable = admission.screen(parsed)
        self.rows: Batch = parsed.batch.where(usable)
        self.positions = np.flatnonzero(usable)  # of those rows among all
        self._rejected = parsed.rejected
        if len(messages) == 1:
            _check_cells(_least_cells(self.rows, schema), "at least ")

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
        if len(self.messages) == 1 and change.cells > limits.ENTRY_CELLS:
            # Cells that the model adds of its own accord, such as adaptive pairs, do not count.
            added, removed = change.update.added, change.update.removed
            cells = [*added.counts, *removed.counts, *added.moments]
            _check_cells(sum(cell[0] in schema.features for cell in cells) + len(change.learned))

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


def _least_cells(rows: Batch, schema: Schema) -> int:
    """The pairs of a value and a class, counted without the cost of scoring the rows."""
    if rows.items.sum() <= limits.ENTRY_CELLS:
        return 0
    labels, cells = rows.labels.map(schema.spec.fold), 0
    for column in rows.features.values():
        if isinstance(column, Bags | DictionaryColumn):
            values = column.tokens if isinstance(column, Bags) else column
            classes = labels.codes[column.rows] if isinstance(column, Bags) else labels.codes
            if len(values.values) * len(labels.values) <= 1000:
                continue
            pairs = (values.codes * len(labels.values) + classes)[values.present & (classes >= 0)]
            cells += len(np.unique(pairs))
    return cells


def _check_cells(cells: int, qualifier: str = "") -> None:
    if cells > limits.ENTRY_CELLS:
        raise InputError(
            f"the entry would change {qualifier}{cells:,} counters and ids, over the limit of "
            f"{limits.ENTRY_CELLS:,}; send fewer rows in each entry",
            "limit",
        )
