"""Which served answers get checked, and how many answers each check stands for.

The precision can be known only from a fair sample of the sure answers. That sample is:

- all of them, if they get labels anyway, as they do with a default label;
- the *audits*, if the spec has `audit`;
- the *probes*, while most of the labels expected above stay out. A probe is a sure answer that is
  handed out as inconclusive, because inconclusive answers do get labels.
"""

import hashlib
from typing import NamedTuple

from tallybayes.spec import Spec

# An answer is recorded under one of these letters, or the first of `error`.
SURE = "o"
NEGATIVE = "n"  # sure, and not the positive class, so it has no bearing on the precision
AUDITED = "a"
PROBE = "p"
UNSURE = "i"
UNTRAINED = "u"
OK = SURE + NEGATIVE + AUDITED  # what the caller saw as `ok`
QUEUED = (UNSURE, PROBE, AUDITED, UNTRAINED)  # these wait in the review queue for a label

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
