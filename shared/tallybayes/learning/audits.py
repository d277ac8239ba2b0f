"""Which served answers get checked, and how many answers each check stands for.

The precision can be known only from a fair sample of the sure answers. That sample is:

- all of them, if they get labels anyway, as they do with a default label;
- the *audits*, if the spec has `audit`;
- the *probes*, while most of the labels expected above stay out. A probe is a sure answer that is
  handed out as inconclusive, because inconclusive answers do get labels.
"""

import hashlib
from typing import NamedTuple

from tallybayes.learning.cutoff import Check, check_of
from tallybayes.spec import Spec

# An answer is recorded under one of these letters, or the first of `untrained` or `error`.
SURE = "o"
NEGATIVE = "n"  # sure, and not the positive class, so it has no bearing on the precision
AUDITED = "a"
PROBE = "p"
UNSURE = "i"
OK = SURE + NEGATIVE + AUDITED  # what the caller saw as `ok`

PROBE_SHARE = 0.05
RECENT = ("recent_audits_asked", "recent_audits_returned")  # the fields of `stats` for `Returns`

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
        return PROBE_SHARE if spec.precision and self.are_too_few(spec) else 0.0


def expected(spec: Spec) -> str:
    """The letter of the answers whose labels are expected."""
    return AUDITED if spec.audit else SURE


class Sampler:
    """Gives each answer its letter and its weight."""

    def __init__(self, spec: Spec, returns: Returns) -> None:
        self._spec, self._probe_share = spec, returns.probe_share(spec)
        self._positive = spec.fold(spec.positive or "")
        if spec.default_label or not (spec.audit or self._probe_share):
            sample = dict.fromkeys(OK, 1.0)
        elif self._probe_share:
            sample = {PROBE: 1 / self._probe_share}
        else:
            sample = {AUDITED: 1 / spec.audit}
        self.weights = {UNSURE: 1.0, **sample} if spec.checks_answers else {}

    def letter(self, status: str, label: str | None, id: str | None, fallback: str) -> str:
        """For an answer that is kept. `fallback` tells apart the rows that have no id."""
        if status != "ok":
            return status[0]
        if self._probe_share and is_drawn(id or fallback, self._probe_share, b"probe"):
            return PROBE
        if self._spec.audit and id is not None and is_drawn(id, self._spec.audit, b"audit"):
            return AUDITED
        is_negative = self._positive and self._spec.fold(label or "") != self._positive
        return NEGATIVE if is_negative else SURE


def is_drawn(id: str, share: float, purpose: bytes) -> bool:
    """By the id alone, so that asking again gives the same choice."""
    digest = hashlib.blake2b(id.encode(), digest_size=8, person=purpose).digest()
    return int.from_bytes(digest) < share * 2**64


def served_check(
    spec: Spec, answer: str, letter: str, log_odds: float, weight: float, label: str
) -> Check:
    """What a label makes of an answer that was served."""
    claim = spec.fold(spec.positive or answer)
    accepted = letter in OK + PROBE and spec.fold(answer) == claim
    return check_of(claim, spec.fold(label), log_odds, weight, accepted)
