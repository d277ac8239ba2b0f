"""The hold: while a command has it, trainers commit nothing, and events wait in their stream.

Answers go on. The hold is a lease, so that learning resumes by itself if the command is killed.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tallybayes.errors import SetupError, TallybayesError
from tallybayes.store.database import Store
from tallybayes.store.meta import new_token
from tallybayes.store.script import Script

LEASE_S = 5.0
_HOLD = Script("hold")


@contextmanager
def holding(store: Store, lease_s: float = LEASE_S) -> Iterator[str]:
    """Gives the holder's token, which a write must show."""
    holder, done = new_token(), threading.Event()

    def lease(seconds: float, take: bool = False) -> bool:
        options = {"holder": holder, "lease_ms": int(seconds * 1000), "take": take}
        return bool(store.link.run(_HOLD(store.keys("hold"), **options)))

    def renew() -> None:
        while not done.wait(lease_s / 4):
            with suppress(TallybayesError):
                lease(lease_s)

    deadline = time.monotonic() + 1.2 * lease_s  # enough for a dead holder's lease to end
    while not lease(lease_s, take=True):
        if time.monotonic() > deadline:
            raise SetupError(f"another command is changing the model {store.model}; let it finish")
        time.sleep(lease_s / 100)
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield holder
    finally:
        done.set()
        renewer.join()
        with suppress(TallybayesError):
            lease(0)


def interrupted(store: Store) -> SetupError:
    return SetupError(f"the model {store.model} was changed from elsewhere meanwhile; try again")
