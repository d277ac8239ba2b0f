"""A target precision: the confidence from which answers have lately been right often enough.

An answer makes a *claim*: that the row is of the `positive` class if the spec has one, and
otherwise of the class answered. A *check* is a claim that has met its label. The latest checks are
kept in parameter cells, a block in each, and the cutoff is found again at fixed counts of
them. So every replica has the same one, and it does not depend on how rows were batched.

Labels do not come fairly, and two rules here make up for that:

- A first label may only repeat the answer, or be a default. So a correction revises its check, and
  checks that are younger than the usual wait for a correction do not vouch for an answer yet.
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
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tallybayes.data.columns import Floats, Ints, Mask
from tallybayes.spec import Spec, seconds
from tallybayes.values import tags_of

SUMMARY = "checks"  # the parameter cell that says where they are

_BLOCK = 32  # checks in a cell
_UNWEIGHTED_BLOCKS = 4  # the first, from before feature weights change the scale of the log-odds
_MOST_LAG = 2048  # checks; a correction that comes later than this counts as a new check
_LAG_OVER = 512  # exceptions, over which the lag is averaged
_SPAN_PER_LAG = 4  # so that most of the checks in use have had their corrections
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

    def passes(self, cutoff: float) -> bool:
        return self.accepted and self.log_odds >= cutoff

    def corrected(self, label: "Label", classes: list[str]) -> Self:
        """`classes` are those that the label names."""
        right = self.claim in map(_code, classes)
        return self._replace(right=right, weight=self.weight * bool(label.name))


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
    served_ns: int = 0  # its request's time, plus its place there to keep the order; or zero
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

    @classmethod
    def of_checks(cls, checks: Checks) -> Self:
        weights = checks["weight"].astype(float)
        if not (total := weights.sum()):
            return cls()
        return cls.of(float(weights @ checks["right"] / total), total**2 / (weights @ weights))


def log_odds(probabilities: Floats, claimed: Ints) -> Floats:
    """Of each row's claimed class against the rest. Unlike a probability, it does not saturate."""
    is_claimed = np.arange(len(probabilities))[:, None] == claimed
    claim, rest = ((probabilities * mask).sum(axis=0) for mask in (is_claimed, ~is_claimed))
    with np.errstate(all="ignore"):
        odds = np.nan_to_num(np.log(claim) - np.log(rest), nan=-_MOST_LOG_ODDS)
    return as_checked(odds.clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS))


def as_checked(log_odds: Floats) -> Floats:
    """Rounded as a check's are, so that an answer at the cutoff passes it."""
    return log_odds.astype(np.float32).astype(float)


def probability(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))


def find_cutoff(checks: Checks, target: float) -> float:
    """The lowest log-odds whose Wilson lower bound reaches the target; infinite if none does."""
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
    parent: str | None = None  # which had a say in them
    first_block: int = 0
    count: int = 0
    exceptions: int = 0  # wrong answers, or rows of the positive class
    lag: float = 0.0  # how many checks pass, on average, before one is reported
    cutoff: float = math.inf  # in log-odds
    changes: float = 0  # since it was found
    found_for: list[float | None] = field(default_factory=list)  # the target and the window
    waiting: list[int] = field(default_factory=list)  # the end of each cell's span of time, sorted
    released_ns: int = 0  # no check of an answer served by then has to wait

    @classmethod
    def read(cls, cell: str | bytes | None) -> Self:
        stored = json.loads(cell or "{}")
        return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})

    @property
    def blocks(self) -> range:
        return range(self.first_block, -(-self.count // _BLOCK))

    def cells(self, window: int) -> list[str]:
        """The names of the cells of the blocks that the cutoff and the estimate rest on."""
        size = max(window + int(_SPAN_PER_LAG * self.lag), _BLOCK)
        first = max((self.count - size) // _BLOCK, self.first_block)
        return list(map(_block_cell, range(first, self.blocks.stop)))

    def note_lag(self, lag: int) -> None:
        self.exceptions += 1
        self.lag += (lag - self.lag) / min(self.exceptions, _LAG_OVER)


class CheckWindow:
    """The latest checks of one model. Its methods change only this object, and `cells` say how.

    Before a batch is followed, `labels` and `corrections` take what is known of its ids. Both go
    by row, and a correction comes just before its row.
    """

    def __init__(self, spec: Spec, parameters: Mapping[str, str]) -> None:
        self.labels: dict[int, Label] = {}
        self.corrections: defaultdict[int, list[Label]] = defaultdict(list)
        self.accepted_rows = 0  # of those that had not been served, and would have been `ok`

        self._spec, self._parameters, self._row = spec, parameters, 0
        self._data: dict[str, bytearray] = {}  # the cells that have been read
        self._changed: set[str] = set()
        self._period = _BLOCK * max(spec.window // 1024, 1)  # changes between two cutoffs
        self._kept = spec.window + (_SPAN_PER_LAG * _MOST_LAG if spec.id_field else 0)
        self._waits_ns = int(1e9 * seconds(spec.default_after or 0))

        self.summary = summary = Summary.read(parameters.get(SUMMARY))
        positive = spec.fold(spec.positive or "")
        about = positive, spec.learns_weights, spec.parent
        is_stale = (summary.positive, summary.weighted, summary.parent) != about
        if is_stale or not self._waits_ns:
            self._delete(map(_waiting_cell, summary.waiting))
            summary.waiting = []
        if is_stale:
            self._delete(map(_block_cell, summary.blocks))
            self.summary = Summary(*about)
        if self.summary.found_for != [spec.precision, spec.window]:
            self._find_cutoff()

    @property
    def cutoff(self) -> float:
        """In log-odds; infinite until there is one."""
        return self.summary.cutoff

    @property
    def checks(self) -> Checks:
        """The latest, oldest first. One that was struck out has no weight."""
        data = b"".join(map(self._read, self.summary.cells(self._spec.window)))
        return np.frombuffer(data, CHECK)

    @property
    def estimate(self) -> Estimate:
        checks, _ = self._span()
        accepted = checks[checks["accepted"]]
        pooled, sampled = map(Estimate.of_checks, (accepted, accepted[accepted["weight"] > 1]))
        # Rows that were learned earlier must not outvote audits or probes that contradict them.
        agree = (sampled.low or 0) <= (pooled.precision or 0) <= (sampled.high or 1)
        is_worse = sampled.precision is not None and sampled.precision < (pooled.low or 0)
        return pooled if agree and not is_worse else sampled

    def follow(self, classes: list[str], truths: Ints, learned: Mask, claims: Claims) -> Floats:
        """Check the batch's next rows, in order. Returns the cutoff that each of them met."""
        columns = (*claims, claims.classes == truths, claims.trained & learned)
        cutoffs = list[float]()
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for claim, odds, _, eligible, right, counts in rows:
            label = self._next_row(cutoffs)
            check = Check(odds, counts, right, eligible and odds >= cutoffs[-1])
            if not (label and label.served):
                self.accepted_rows += check.accepted and counts
            if label:
                name = self.summary.positive or classes[claim]
                self._meet(label, label.served or check._replace(claim=_code(name)))
            else:
                self._add(check)
        return np.array(cutoffs)

    def follow_tags(
        self, rows: list[list[Check]], served: Mapping[int, list[Check]], sure: Mask
    ) -> Floats:
        """`follow` where a row claims each of its likely tags. Those `served` take its place."""
        cutoffs = list[float]()
        for at, checks in enumerate(rows):
            label = self._next_row(cutoffs)
            if label and label.served:
                checks = [c._replace(weight=label.served.weight) for c in served.get(at, ())]
            elif at in served:
                checks = served[at]
            else:
                checks = [check._replace(accepted=check.passes(cutoffs[-1])) for check in checks]
                self.accepted_rows += bool(sure[at]) and all(check.accepted for check in checks)
            for check in checks:
                self._add(check._replace(key=_key(label.id) ^ check.claim) if label else check)
        return np.array(cutoffs)

    def release(self, until_ns: int) -> None:
        """Every answer that was served by that time has its label now, so their checks count."""
        summary = self.summary
        summary.released_ns = max(summary.released_ns, until_ns)
        for end in summary.waiting.copy():
            data = self._read(name := _waiting_cell(end))
            while data and (first := _WAITING.unpack_from(data))[0] <= until_ns:
                del self._edit(name)[: _WAITING.size]
                (self._revise if first[1] else self._add)(Check(*first[2:]))
            if data:
                return
            summary.waiting.remove(end)

    def cells(self) -> dict[str, str]:
        """Ends the batch. Returns the parameter cells that changed; an empty one is deleted."""
        self._correct(self._row)
        cells = {name: _encode(self._data[name]) for name in sorted(self._changed)}
        return cells | {SUMMARY: json.dumps(asdict(self.summary))} if cells else {}

    def _next_row(self, cutoffs: list[float]) -> Label | None:
        """Make the corrections before it, and note its cutoff. With no target, any claim passes."""
        if self.corrections:
            self._correct(self._row)
        cutoffs.append(self.summary.cutoff if self._spec.precision else -math.inf)
        self._row += 1
        return self.labels.get(self._row - 1)

    def _correct(self, row: int) -> None:
        for label in self.corrections.pop(row, ()):
            if self._spec.multilabel:
                self._correct_tags(label)
            elif (check := label.served or self._find(_key(label.id))[0]) and self._counts(check):
                self._meet(label, check.corrected(label, [label.name]), revises=True)

    def _correct_tags(self, label: Label) -> None:
        data = b"".join(self._read(_block_cell(block)) for block in self.summary.blocks)
        checks = np.frombuffer(data, CHECK)
        of_id = (checks["key"] ^ checks["claim"] == _key(label.id)) & (checks["weight"] > 0)
        for check in map(Check._make, checks[of_id].tolist()):
            self._revise(check.corrected(label, tags_of(label.name)))

    def _meet(self, label: Label, check: Check, revises: bool = False) -> None:
        check = check._replace(key=_key(label.id))
        if label.by_default:
            self.release(label.served_ns)
        if self._waits_ns and label.served_ns > self.summary.released_ns:
            self._wait(label.served_ns, revises, check)
        else:
            (self._revise if revises else self._add)(check)

    def _wait(self, served_ns: int, revises: bool, check: Check) -> None:
        if not (revises or self._counts(check)):
            return
        waiting, width = self.summary.waiting, max(self._waits_ns // _WAITING_CELLS, 1)
        if (end := -(-served_ns // width) * width) not in waiting:
            waiting[:] = sorted([*waiting, end])
        data, size = self._edit(_waiting_cell(end)), _WAITING.size
        at = size * bisect_right(
            range(0, len(data), size), served_ns, key=lambda at: _WAITING.unpack_from(data, at)[0]
        )
        data[at:at] = _WAITING.pack(served_ns, revises, *check)

    def _revise(self, check: Check) -> None:
        summary, (old, number) = self.summary, self._find(check.key)
        if old and check.weight and old.right == check.right:
            return
        stays = old and check.weight and summary.count - number <= _MOST_LAG
        if old:
            block, at = divmod(number, _BLOCK)
            revised = check if stays else check._replace(weight=0)
            _PACKED.pack_into(self._edit(_block_cell(block)), at * _PACKED.size, *revised)
        if stays:
            summary.note_lag(summary.count - number)
            self._note_change(check)
        else:
            self._add(check, _MOST_LAG)

    def _find(self, key: int) -> tuple[Check | None, int]:
        """An id's latest check, if it is kept, and its number."""
        packed = key.to_bytes(8, "little")
        for block in reversed(self.summary.blocks):
            data = self._read(_block_cell(block))
            at, offset = divmod(data.rfind(packed), _PACKED.size)
            if offset == _KEY_AT:
                return Check(*_PACKED.unpack_from(data, at * _PACKED.size)), block * _BLOCK + at
        return None, 0

    def _counts(self, check: Check) -> bool:
        is_too_unlikely = self.summary.positive and check.log_odds < _LEAST_POSITIVE
        return bool(check.weight and not is_too_unlikely)

    def _add(self, check: Check, lag: int = 0) -> None:
        if not self._counts(check):
            return
        summary = self.summary
        self._edit(_block_cell(summary.count // _BLOCK)).extend(_PACKED.pack(*check))
        summary.count += 1
        if lag or check.right == bool(summary.positive):
            summary.note_lag(lag)
        if summary.count % _BLOCK == 0:
            first = max((summary.count - max(self._kept, _BLOCK)) // _BLOCK, summary.first_block)
            if summary.weighted and summary.count >= (_UNWEIGHTED_BLOCKS + 2) * _BLOCK:
                first = max(first, _UNWEIGHTED_BLOCKS)
            self._delete(map(_block_cell, range(summary.first_block, first)))
            summary.first_block = first
        self._note_change(check)

    def _note_change(self, check: Check) -> None:
        """An accepted error brings the next cutoff nearer by all the answers that it stands for."""
        self.summary.changes += check.weight if check.accepted and not check.right else 1
        if self.summary.changes >= self._period:
            self.summary.changes = 0
            self._find_cutoff()

    def _find_cutoff(self) -> None:
        spec, summary, cutoff = self._spec, self.summary, math.inf
        if target := spec.precision:
            checks, old_enough = self._span()
            latest = checks[:old_enough][-spec.window :]
            accepted = latest["right"][latest["accepted"]]
            # Aim higher to make up for errors beyond the target; gently if that is seen late.
            excess_errors = max(target * len(accepted) - int(accepted.sum()), 0)
            aim = target + excess_errors / (_MAKE_UP_OVER + 2 * summary.lag)
            cutoff = find_cutoff(checks, min(aim, (1 + target) / 2))
        # Sure answers can carry the target alone, and must not let in what is more likely wrong.
        summary.cutoff = cutoff if summary.positive else max(cutoff, 0.0)
        summary.found_for = [spec.precision, spec.window]

    def _span(self) -> tuple[Checks, int]:
        """The checks in use, and how many are old enough. The rest are errors that count early."""
        checks = self.checks
        counts, young = checks["weight"] > 0, max(len(checks) - int(self.summary.lag), 0)
        counts[young:] &= False if self.summary.positive else ~checks["right"][young:]
        return checks.compress(counts), int(counts[:young].sum())

    def _read(self, name: str) -> bytearray:
        if name not in self._data:
            self._data[name] = _decode(self._parameters.get(name, ""))
        return self._data[name]

    def _edit(self, name: str) -> bytearray:
        self._changed.add(name)
        return self._read(name)

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._edit(name).clear()


def served_check(
    spec: Spec, answer: str, letter: str, log_odds: float, weight: float, label: str
) -> Check:
    """What a label makes of an answer that was served."""
    claim = spec.fold(spec.positive or answer)
    accepted = letter in OK + PROBE and spec.fold(answer) == claim
    return Check(log_odds, weight, claim == spec.fold(label), accepted, claim=_code(claim))


def waiting_since_ns(parameters: Mapping[str, str]) -> float:
    """When the answer of the oldest waiting check was served; infinite if none waits."""
    waiting = Summary.read(parameters.get(SUMMARY)).waiting
    data = _decode(parameters.get(_waiting_cell(waiting[0]), "")) if waiting else None
    return int(_WAITING.unpack_from(data)[0]) if data else math.inf


def check_cells(parameters: Mapping[str, str]) -> dict[str, str]:
    return {name: cell for name, cell in parameters.items() if name.partition(":")[0] == SUMMARY}


def _code(label: str) -> int:
    return zlib.crc32(label.encode())


def _key(id: str) -> int:
    return int.from_bytes(hashlib.blake2b(id.encode(), digest_size=8).digest())


def _block_cell(block: int) -> str:
    return f"{SUMMARY}:{block}"


def _waiting_cell(end_ns: int) -> str:
    return f"{SUMMARY}:waiting:{end_ns}"


def _encode(data: bytearray) -> str:
    return _MARK + b2a_base64(data, newline=False).decode() if data else ""


def _decode(cell: str) -> bytearray:
    data = a2b_base64(cell.removeprefix(_MARK))
    if cell.startswith(_MARK):
        return bytearray(data)
    # Format 2 stored no key and no claim.
    short = (data[at : at + _KEY_AT] for at in range(0, len(data), _KEY_AT))
    return bytearray().join(check.ljust(_PACKED.size, b"\0") for check in short)


# Which served answers get checked, and how many answers each check stands for.
#
# The precision can be known only from a fair sample of the sure answers. That sample is:
#
# - all of them, if they get labels anyway, as they do with a default label;
# - the *audits*, if the spec has `audit`;
# - the *probes*, while most of the labels expected above stay out. A probe is a sure answer that is
#   handed out as inconclusive, because inconclusive answers do get labels.

# An answer is recorded under one of these letters, or the first of `error`.
SURE = "o"
NEGATIVE = "n"  # sure, and not the positive class, so it has no bearing on the precision
AUDITED = "a"
PROBE = "p"
UNSURE = "i"
UNTRAINED = "u"
OK = SURE + NEGATIVE + AUDITED  # what the caller saw as `ok`
QUEUED = (UNSURE, PROBE, AUDITED, UNTRAINED)  # these wait in the review queue for a label

RECENT = ("recent_audits_asked", "recent_audits_returned")  # the fields of `stats` for `Returns`

_PROBE_SHARE = 0.05
_LEAST_RETURNED = 0.5
_ENOUGH_AUDITS, _ENOUGH_ANSWERS = 30, 100  # to judge how many come back


class Returns(NamedTuple):
    """The recent answers whose labels are expected, and how many of them got one."""

    asked: int = 0
    returned: int = 0

    def are_too_few(self, spec: Spec) -> bool:
        enough = _ENOUGH_AUDITS if spec.audit else _ENOUGH_ANSWERS
        is_short = self.asked >= enough and self.returned < _LEAST_RETURNED * self.asked
        return is_short and not spec.default_label

    def probe_share(self, spec: Spec) -> float:
        return _PROBE_SHARE if spec.precision and self.are_too_few(spec) else 0.0


def expected(spec: Spec) -> str:
    """The letter of the answers whose labels are expected."""
    return AUDITED if spec.audit else SURE


class Sampler(NamedTuple):
    """Gives each answer its letter and its weight."""

    spec: Spec
    returns: Returns

    def letter(self, status: str, label: str | None, id: str | None, place: object) -> str:
        """`status` is a first letter, and `place` tells apart the rows that have no id."""
        spec = self.spec
        if status != SURE:
            return status
        share = self.returns.probe_share(spec)
        if share and is_drawn(id or repr(place), share, b"probe"):
            return PROBE
        if spec.audit and id and is_drawn(id, spec.audit, b"audit"):
            return AUDITED
        is_negative = spec.positive and spec.fold(label or "") != spec.fold(spec.positive)
        return NEGATIVE if is_negative else SURE

    def weight(self, letter: str) -> float:
        """Labels for sure answers outside the sample are mostly complaints, and are no checks."""
        spec = self.spec
        if letter == UNSURE:
            return 1.0
        if share := self.returns.probe_share(spec):
            return (letter == PROBE) / share
        if spec.audit and not spec.default_label:
            return (letter == AUDITED) / spec.audit
        return float(letter in OK)


def is_drawn(id: str, share: float, purpose: bytes) -> bool:
    """By the id alone, so that asking again gives the same choice."""
    digest = hashlib.blake2b(id.encode(), digest_size=8, person=purpose).digest()
    return int.from_bytes(digest) < share * 2**64
