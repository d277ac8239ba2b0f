"""Commands to the server that holds one model, with replies left unparsed.

A command is sent again only when Redis has said that it did not run it. Every other failure
reaches the caller as `Unavailable`, which tells whether it may have.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import redis
from hiredis import pack_command
from redis.connection import AbstractConnection
from redis.exceptions import MovedError

from tallybayes.errors import NoSuchModel, SetupError, TallybayesError, Unavailable
from tallybayes.store.address import Address, Node
from tallybayes.store.script import SOURCES, Command

Work = Callable[[], object]

_MOVING = {"MOVED", "ASK", "TRYAGAIN"}
_PASSING = _MOVING | {
    *("BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "MISCONF"),
    *("NOREPLICAS", "OOM", "READONLY", "UNBLOCKED"),
}
_MIGRATION_PATIENCE_S = 5.0
_SENTINEL_CHECK_S = 1.0  # a replaced primary goes on taking writes for a while, and loses them


class Link:
    """Safe across threads and forks. Each call borrows a connection, or opens one more."""

    def __init__(self, address: Address, key: str, node: Node | None = None) -> None:
        self.address = address
        self._key = key
        self._node = node
        self._located_at = time.monotonic()
        self._idle: list[tuple[Node, AbstractConnection]] = []
        self._scripts: set[object] = set()  # those that the server is thought to have
        self._pid = os.getpid()

    def call(self, *command: str | bytes | int | float) -> Any:
        return self.pipeline([command])[0]

    def run(self, command: Command) -> Any:
        return self.pipeline([command])[0]

    def pipeline(self, commands: Sequence[Command], meanwhile: Work | None = None) -> list[Any]:
        """Run commands in order, in one round trip; and `meanwhile`, while Redis is at them."""
        replies = self._exchange(commands, meanwhile)
        if any(isinstance(reply, Exception) for reply in replies):
            self._recover(commands, replies)
        return replies

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for _, connection in idle:
            connection.disconnect()

    def _recover(self, commands: Sequence[Command], replies: list[Any]) -> None:
        """Load missing scripts and follow a slot that moves; raise for anything else."""
        deadline = time.monotonic() + _MIGRATION_PATIENCE_S
        while failed := [at for at, reply in enumerate(replies) if isinstance(reply, Exception)]:
            first, error = failed[0], replies[failed[0]]
            code = getattr(error, "status_code", None)
            if code == "NOSCRIPT":
                self._scripts.discard(commands[first][1])
                replies[first] = self._exchange([commands[first]])[0]
                continue
            # Only the tail of a pipeline can be sent again without changing the order.
            is_tail = len(failed) == len(commands) - first
            if code not in _MOVING or not is_tail or time.monotonic() > deadline:
                raise self._translate(error, code, in_doubt=len(failed) < len(commands))
            if isinstance(error, MovedError) and self._node:
                self._node = (error.host or self._node[0], error.port)
            else:
                time.sleep(0.02)
            try:
                replies[first:] = self._exchange(commands[first:])
            except Unavailable as outage:
                outage.in_doubt |= first > 0
                raise

    def _translate(self, error: Exception, code: str | None, in_doubt: bool) -> TallybayesError:
        text = str(error) if str(error).startswith(code or "") else f"{code} {error}"
        if code == "NOGROUP":
            return NoSuchModel("the model's streams do not exist")
        if code in _PASSING:
            self._node = None
            self.close()
            return Unavailable(f"Redis at {self.address} says: {text}", in_doubt=in_doubt)
        return SetupError(f"Redis at {self.address} says: {text}")

    def _exchange(self, commands: Sequence[Command], meanwhile: Work | None = None) -> list[Any]:
        sent = False
        replies: list[Any] = []
        try:
            node, connection = self._borrow()
            packed = b"".join([pack_command(self._with_source(c)) for c in commands])  # type: ignore[arg-type]
            sent = True
            connection.send_packed_command([packed], check_health=False)
            if meanwhile:
                meanwhile()
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except redis.ResponseError as error:
                    replies.append(error)
        except (redis.RedisError, OSError) as error:
            self._node = None
            self.address.check(error)
            refused = isinstance(error, redis.BusyLoadingError) and not replies
            raise Unavailable(
                f"cannot reach Redis at {self.address}: {str(error).rstrip('.')}",
                in_doubt=sent and not refused,
            ) from None
        self._idle.append((node, connection))
        return replies

    def _with_source(self, command: Command) -> Command:
        if command[0] != "EVALSHA" or command[1] in self._scripts:
            return command
        self._scripts.add(command[1])
        return ("EVAL", SOURCES[command[1]], *command[2:])

    def _borrow(self) -> tuple[Node, AbstractConnection]:
        if self._pid != os.getpid():
            self._pid, self._idle = os.getpid(), []
        node = self._locate()
        with suppress(IndexError):
            while True:
                place, connection = self._idle.pop()
                # Anything to read on an idle connection means that the server has closed it.
                with suppress(redis.RedisError):
                    if place == node and not connection.can_read():
                        return node, connection
                connection.disconnect()
        self._scripts.clear()
        connection = self.address.connection(node)
        connection.connect()
        return node, connection

    def _locate(self) -> Node:
        node = self._node
        if node is None:
            node = self._node = self.address.locate(self._key)
        elif (
            self.address.topology == "sentinel"
            and time.monotonic() > self._located_at + _SENTINEL_CHECK_S
        ):
            with suppress(Unavailable):
                node = self._node = self.address.locate(self._key)
            self._located_at = time.monotonic()
        return node
