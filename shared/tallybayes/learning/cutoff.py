"""A target precision: the confidence from which answers have lately been right often enough.

An answer makes a *claim*: that the row is of the `positive` class if the spec has one, and
otherwise of the class answered. A *check* is a claim that has met its label. The latest checks are
kept in the model's memory cells, a block in each, and the cutoff is found again at fixed counts of
them. So every replica has the same one, and it does not depend on how rows were batched.

Labels do not come fairly, and two rules here make up for that:

- A first label may only repeat the answer. So a correction strikes its check out and adds it again
  as the newest, and the errors count in full however late they are reported.
- With a default label, the exceptions come first. So their checks wait, and take their turn among
  the defaults in the order in which the answers were served.
"""

import hashlib
import json
import math
import struct
import zlib
from binascii import a2b_base64, b2a_base64
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tallybayes.data.columns import Floats, Ints, Mask
from tallybayes.spec import Spec, seconds

SUMMARY = "checks"  # the memory cell that says where they are

_BLOCK = 32  # checks in a cell
_UNWEIGHTED_BLOCKS = 4  # the first, from before feature weights change the scale of the log-odds
_CORRECTABLE = 8192  # checks that are kept beyond the window, where there are ids
_LAG_OVER = 128  # errors, over which their lag is averaged
_SPAN_PER_LAG = 3  # so that a burst of corrections is set against all the answers that it is about
_WAITING_CELLS = 256  # over `default_after`

_Z = 0.25  # of the Wilson bound; small, since errors beyond the target are also made up for
_Z_95 = 1.96
_LEAST_CHECKS = 20  # effective, above a cutoff
_MAKE_UP_OVER = 300  # accepted answers, over which errors beyond the target are made up for
_MOST_LOG_ODDS = 700.0
_LEAST_POSITIVE = math.log(0.01)  # less likely rows would only crowd a rare class out of the window


class Check(NamedTuple):
    log_odds: float
    weight: float  # how many answers it stands for
    right: bool
    accepted: bool  # it passed the cutoff, so it counts toward the precision
    key: int = 0  # of its id, by which a correction finds it
    claim: int = 0  # the class, as `_code` gives it


CHECK = np.dtype({"names": Check._fields, "formats": ["<f4", "<f4", "?", "?", "<u8", "<u4"]})
Checks = NDArray[np.void]

_PACKED = struct.Struct("<ff??QI")
_KEY_AT = 10  # also the size of a check in a block without the mark
_MARK = "."
_WAITING = struct.Struct("<q?" + _PACKED.format[1:])  # when it was served, and if it is a revision


class Claims(NamedTuple):
    """By row."""

    classes: Ints  # positions
    log_odds: Floats
    trained: Mask
    eligible: Mask  # nothing but the cutoff can keep it from being an `ok` answer


class Label(NamedTuple):
    """What is known of a label beside its row."""

    id: str
    name: str = ""  # folded; empty if a correction withdraws the label
    served: Check | None = None  # of the answer that the id got, in place of the row's own
    served_us: int = 0  # zero if there was no request, or its time is unknown
    by_default: bool = False


class Estimate(NamedTuple):
    """A precision, with its 95% interval."""

    precision: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, share: float, n: float) -> Self:
        low, high = _wilson(np.array([share]), n, np.array([-_Z_95, _Z_95])).clip(0, 1).tolist()
        return cls(share, min(low, share), max(high, share))


def is_audited(id: str, share: float) -> bool:
    digest = hashlib.blake2b(id.encode(), digest_size=8, person=b"audit").digest()
    return int.from_bytes(digest) < share * 2**64


def log_odds(probabilities: Floats, claimed: Ints) -> Floats:
    """Of each row's claimed class against the rest. Unlike a probability, it does not saturate."""
    is_claimed = np.arange(len(probabilities))[:, None] == claimed
    claim, rest = ((probabilities * mask).sum(axis=0) for mask in (is_claimed, ~is_claimed))
    with np.errstate(all="ignore"):
        odds = np.nan_to_num(np.log(claim) - np.log(rest), nan=-_MOST_LOG_ODDS)
    # Rounded as a check is, so that an answer at the cutoff passes it.
    rounded: Floats = odds.clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS).astype(np.float32).astype(float)
    return rounded


def probability(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))


def find_cutoff(checks: Checks, target: float) -> float:
    """The lowest log-odds whose Wilson lower bound reaches the target; infinite if none does."""
    accepted = checks["right"][checks["accepted"]]
    excess_errors = max(target * len(accepted) - accepted.sum(), 0)
    target = min(target + excess_errors / _MAKE_UP_OVER, (1 + target) / 2)

    order = np.argsort(-checks["log_odds"], kind="stable")
    odds, weights = checks["log_odds"][order], checks["weight"][order].astype(float)
    total = weights.cumsum()
    n, share = total**2 / (weights**2).cumsum(), (weights * checks["right"][order]).cumsum() / total
    reaches = (_wilson(share, n, -_Z) >= target) & (n >= _LEAST_CHECKS - 1e-6)
    enough = np.flatnonzero(reaches & (np.diff(odds, append=-np.inf) < 0))  # ties stay together
    return float(odds[enough[-1]]) if len(enough) else math.inf


def _wilson(share: Floats, n: Floats | float, z: Floats | float) -> Floats:
    """The bound that lies `z` standard errors from a share of `n`."""
    margin = z * np.sqrt(np.maximum(share * (1 - share), 0) / n + (z / n) ** 2 / 4)
    bound: Floats = (share + z**2 / (2 * n) + margin) / (1 + z**2 / n)
    return bound


@dataclass
class Summary:
    positive: str = ""  # the class that the checks are about; empty for whichever was answered
    weighted: bool = False  # the log-odds are those of learned feature weights
    first_block: int = 0
    count: int = 0
    lag: float = 0.0  # how many checks pass, on average, before an error is reported
    cutoff: float = math.inf  # in log-odds
    found_for: list[float | None] = field(default_factory=list)  # the target and the window
    waiting: list[int] = field(default_factory=list)  # the end of each cell's span of time, sorted
    released_us: int = 0  # no check of an answer served by then has to wait

    @classmethod
    def read(cls, cell: str | bytes | None) -> Self:
        stored = json.loads(cell or "{}")
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    @property
    def blocks(self) -> range:
        return range(self.first_block, -(-self.count // _BLOCK))

    def span(self, window: int) -> range:
        """The blocks that the cutoff and the estimate rest on."""
        size = max(window + int(_SPAN_PER_LAG * self.lag), _BLOCK)
        return range(max((self.count - size) // _BLOCK, self.first_block), self.blocks.stop)

    def cells(self, window: int) -> list[str]:
        """The names of the memory cells that hold those blocks."""
        return list(map(_block_cell, self.span(window)))


class CheckWindow:
    """The latest checks of one model. Its methods change only this object, and `cells` say how.

    Before a batch is followed, `labels` and `corrections` take what is known of its ids. Both go
    by row, and a correction comes just before its row.
    """

    def __init__(self, spec: Spec, memory: Mapping[str, str]) -> None:
        self.labels: dict[int, Label] = {}
        self.corrections: defaultdict[int, list[Label]] = defaultdict(list)
        self.accepted_rows = 0  # of those that had not been served, and would have been `ok`

        self._spec, self._memory, self._row = spec, memory, 0
        self._data: dict[str, bytearray] = {}  # the cells that have been read
        self._changed: set[str] = set()
        self._period = _BLOCK * max(spec.window // 1024, 1)  # checks between two cutoffs
        self._kept = spec.window + (_CORRECTABLE if spec.id_field else 0)
        self._waits_us = int(1e6 * seconds(spec.default_after or 0))

        self.summary = summary = Summary.read(memory.get(SUMMARY))
        positive = spec.fold(spec.positive or "")
        is_stale = (summary.positive, summary.weighted) != (positive, spec.learns_weights)
        if is_stale or not self._waits_us:
            self._delete(*map(_waiting_cell, summary.waiting))
            summary.waiting = []
        if is_stale:
            self._delete(*map(_block_cell, summary.blocks))
            self.summary = Summary(positive, spec.learns_weights)
        if self.summary.found_for != [spec.precision, spec.window]:
            self._find_cutoff()

    @property
    def cutoff(self) -> float:
        """In log-odds; infinite until there is one."""
        return self.summary.cutoff

    @property
    def estimate(self) -> Estimate:
        checks = self._span()
        weights = checks["weight"].astype(float) * checks["accepted"]
        if not (total := weights.sum()):
            return Estimate()
        share = float((weights * checks["right"]).sum() / total)
        return Estimate.of(share, total**2 / (weights**2).sum())

    def follow(self, classes: list[str], truths: Ints, learned: Mask, claims: Claims) -> Floats:
        """Check the batch's next rows, in order. Returns the cutoff that each of them met."""
        columns = (*claims, claims.classes == truths, claims.trained & learned)
        cutoffs, any_passes = [], not self._spec.precision
        for claim, odds, _, eligible, right, counts in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            if self.corrections:
                self._correct(self._row)
            cutoffs.append(cutoff := self.summary.cutoff)
            check = Check(odds, counts, right, eligible and (any_passes or odds >= cutoff))
            label = self.labels.get(self._row)
            self._row += 1
            if not (label and label.served):
                self.accepted_rows += check.accepted and counts
            if label:
                name = self.summary.positive or classes[claim]
                self._meet(label, label.served or check._replace(claim=_code(name)))
            else:
                self._add(check)
        return np.array(cutoffs)

    def release(self, until_us: int) -> None:
        """Every answer that was served by that time has its label now, so their checks count."""
        summary = self.summary
        summary.released_us = max(summary.released_us, until_us)
        for end in summary.waiting.copy():
            data = self._read(name := _waiting_cell(end))
            while data and (first := _WAITING.unpack_from(data))[0] <= until_us:
                del data[: _WAITING.size]
                self._changed.add(name)
                (self._revise if first[1] else self._add)(Check(*first[2:]))
            if data:
                return
            summary.waiting.remove(end)

    def cells(self) -> dict[str, str]:
        """Ends the batch. Returns the memory cells that have changed; an empty one is deleted."""
        self._correct(self._row)
        if not self._changed:
            return {}
        cells = {name: _encode(self._data[name]) for name in sorted(self._changed)}
        return cells | {SUMMARY: json.dumps(asdict(self.summary))}

    def _correct(self, row: int) -> None:
        for label in self.corrections.pop(row, ()):
            check = label.served or self._find(_key(label.id))[0]
            if check:
                right, weight = check.claim == _code(label.name), check.weight * bool(label.name)
                self._meet(label, check._replace(right=right, weight=weight), revises=True)

    def _meet(self, label: Label, check: Check, revises: bool = False) -> None:
        check = check._replace(key=_key(label.id))
        if label.by_default:
            self.release(label.served_us)
        if self._waits_us and label.served_us > self.summary.released_us:
            self._wait(label.served_us, revises, check)
        else:
            (self._revise if revises else self._add)(check)

    def _wait(self, served_us: int, revises: bool, check: Check) -> None:
        if not (revises or self._counts(check)):
            return
        waiting, width = self.summary.waiting, max(self._waits_us // _WAITING_CELLS, 1)
        if (end := -(-served_us // width) * width) not in waiting:
            waiting[:] = sorted([*waiting, end])
        data, size = self._read(name := _waiting_cell(end)), _WAITING.size
        at = size * bisect_right(
            range(0, len(data), size), served_us, key=lambda at: _WAITING.unpack_from(data, at)[0]
        )
        data[at:at] = _WAITING.pack(served_us, revises, *check)
        self._changed.add(name)

    def _revise(self, check: Check) -> None:
        old, number = self._find(check.key)
        if old and check.weight and old.right == check.right:
            return
        if old:
            block, at = divmod(number, _BLOCK)
            self._changed.add(name := _block_cell(block))
            _PACKED.pack_into(self._read(name), at * _PACKED.size, *Check(0, 0, False, False))
        self._add(check, lag=min(self.summary.count - number, _CORRECTABLE))

    def _find(self, key: int) -> tuple[Check | None, int]:
        """An id's latest check and its number; or None, and a number before all that are kept."""
        packed = key.to_bytes(8, "little")
        for block in reversed(self.summary.blocks):
            data = self._read(_block_cell(block))
            at, offset = divmod(data.rfind(packed), _PACKED.size)
            if offset == _KEY_AT:
                return Check(*_PACKED.unpack_from(data, at * _PACKED.size)), block * _BLOCK + at
        return None, self.summary.first_block * _BLOCK

    def _counts(self, check: Check) -> bool:
        is_too_unlikely = self.summary.positive and check.log_odds < _LEAST_POSITIVE
        return bool(check.weight and not is_too_unlikely)

    def _add(self, check: Check, lag: int = 0) -> None:
        if not self._counts(check):
            return
        summary = self.summary
        self._changed.add(name := _block_cell(summary.count // _BLOCK))
        self._read(name).extend(_PACKED.pack(*check))
        summary.count += 1
        if lag or not check.right:
            summary.lag += (lag - summary.lag) / _LAG_OVER
        if summary.count % self._period == 0:
            first = max((summary.count - max(self._kept, _BLOCK)) // _BLOCK, summary.first_block)
            if summary.weighted and summary.count >= (_UNWEIGHTED_BLOCKS + 2) * _BLOCK:
                first = max(first, _UNWEIGHTED_BLOCKS)
            self._delete(*map(_block_cell, range(summary.first_block, first)))
            summary.first_block = first
            self._find_cutoff()

    def _find_cutoff(self) -> None:
        spec, summary = self._spec, self.summary
        cutoff = find_cutoff(self._span(), spec.precision) if spec.precision else math.inf
        # Sure answers can carry the target alone, and must not let in what is more likely wrong.
        summary.cutoff = cutoff if summary.positive else max(cutoff, 0.0)
        summary.found_for = [spec.precision, spec.window]

    def _span(self) -> Checks:
        data = b"".join(map(self._read, self.summary.cells(self._spec.window)))
        checks: Checks = np.frombuffer(data, CHECK)
        return checks.compress(checks["weight"] > 0)

    def _read(self, name: str) -> bytearray:
        if name not in self._data:
            self._data[name] = _decode(self._memory.get(name, ""))
        return self._data[name]

    def _delete(self, *names: str) -> None:
        self._data |= {name: bytearray() for name in names}
        self._changed.update(names)


def check_of(claim: str, label: str, log_odds: float, weight: float, accepted: bool) -> Check:
    """The check of an answer that was served. Both classes are folded."""
    return Check(log_odds, weight, claim == label, accepted, claim=_code(claim))


def _code(label: str) -> int:
    return zlib.crc32(label.encode())


def _key(id: str) -> int:
    return int.from_bytes(hashlib.blake2b(id.encode(), digest_size=8).digest())


def _block_cell(block: int) -> str:
    return f"{SUMMARY}:{block}"


def _waiting_cell(end_us: int) -> str:
    return f"{SUMMARY}:waiting:{end_us}"


def _encode(data: bytearray) -> str:
    return _MARK + b2a_base64(data, newline=False).decode() if data else ""


def _decode(cell: str) -> bytearray:
    data = a2b_base64(cell.removeprefix(_MARK))
    if cell.startswith(_MARK):
        return bytearray(data)
    # Format 2 stored no key and no claim.
    short = (data[at : at + _KEY_AT] for at in range(0, len(data), _KEY_AT))
    return bytearray().join(check.ljust(_PACKED.size, b"\0") for check in short)
