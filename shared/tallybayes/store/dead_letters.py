"""Reading dead letters, and sending them again."""

from collections.abc import Iterator

from tallybayes.store.database import Store
from tallybayes.store.script import Script
from tallybayes.wire.dead_letters import DeadLetter

_REPLAY = Script("replay")
_LETTERS_PER_PAGE = 200
_MAX_FIELDS = 7000  # what Lua can pass to one command


def letters(store: Store) -> Iterator[DeadLetter]:
    """Those there now, oldest first. Any that arrive meanwhile are left out."""
    key, start = store.key("dead"), b"-"
    newest = store.link.call("XREVRANGE", key, "+", "-", "COUNT", 1)
    while newest and (
        page := store.link.call("XRANGE", key, start, newest[0][0], "COUNT", _LETTERS_PER_PAGE)
    ):
        yield from map(DeadLetter.read, page)
        start = b"(" + page[-1][0]


def replay(store: Store) -> tuple[int, int]:
    """Move the letters back to `events`. Returns how many went, and how many were too cut to."""
    moved = kept = 0
    for letter in letters(store):
        if 0 < len(fields := letter.as_event()) <= _MAX_FIELDS:
            moved += store.link.run(_REPLAY(store.keys("dead", "events"), [letter.id, *fields]))
        else:
            kept += 1
    return moved, kept
