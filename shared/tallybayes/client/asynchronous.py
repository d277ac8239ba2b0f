"""A client's way to Redis under asyncio, on a fixed number of connections. Nothing is retried.

Commands that return at once share one connection to each server, and those of concurrent callers
travel in one pipeline. Waits for a reply take one of a few more connections, or else poll.
"""

import asyncio
import copy
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import redis
from hiredis import pack_command
from redis.asyncio.connection import AbstractConnection

from tallybayes.client.core import LEAST_BLOCK_S, Caller, Channel, RequestOptions
from tallybayes.data.schema import Features, as_row
from tallybayes.errors import Unavailable
from tallybayes.learning.prediction import Prediction
from tallybayes.store.connection import Address, Command, Node
from tallybayes.store.database import Database, Store
from tallybayes.wire import codec

T = TypeVar("T")

_BLOCKING_CONNECTIONS = 8  # to each server
_THREADS = 2  # for synchronous code; each may hold a connection
_CALLS_PER_TRIP = 1000


class BatchingCaller(Caller):
    """Rows that are asked about in the same turn of the event loop travel together."""

    def __init__(self, channel: Channel, max_backlog: float) -> None:
        super().__init__(channel, max_backlog)
        self._open: dict[RequestOptions, _Batch] = {}

    async def predict(self, x: Features, options: RequestOptions) -> Prediction:
        """A caller that is cancelled leaves the others' rows alone."""
        row, shared = as_row(x), options._replace(context=None)
        codec.pack([row])  # a row that cannot be sent must fail alone
        if (batch := self._open.get(shared)) is None or batch.task.done():
            batch = self._open[shared] = _Batch(partial(self._ask, shared))
        at = len(batch.rows)
        batch.rows.append(row)
        batch.callers += 1
        try:
            answer = (await asyncio.shield(batch.task))[at]
        finally:
            batch.callers -= 1
            if not batch.callers and self._open.get(shared) is not batch:
                batch.task.cancel()
            del batch  # or an error's traceback would make a cycle, which keeps the rows
        return answer if options.context is None else replace(answer, context=options.context)

    async def _ask(self, options: RequestOptions, rows: list[Features]) -> list[Prediction]:
        await asyncio.sleep(0)  # for callers that have just been woken
        is_wanted = self._open.pop(options).callers
        return list(await self.predict_few(rows, options)) if is_wanted else []


class _Batch:
    def __init__(self, send: Callable[[list[Features]], Coroutine[Any, Any, list[Prediction]]]):
        self.rows: list[Features] = []
        self.callers = 0  # that have not been cancelled
        self.task = asyncio.create_task(send(self.rows))


@dataclass
class AsyncChannel(Channel):
    transport: "AsyncTransport"

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        server = await self.transport.locate(self.store)
        return await self._resolve(commands, await server.share(commands))

    async def pop(self, before: list[Command], key: str, block_s: float, waited_s: float) -> Any:
        if (server := await self.transport.locate(self.store)).spare_connections > 0:
            commands = [*before, ("BLPOP", key, block_s)]
            return await self._resolve(commands, await server.block(commands, block_s), True)
        # No connection is free to wait on, so look now, and again in a while.
        *replies, is_ready = await self.pipeline([*before, ("EXISTS", key)])
        if is_ready:
            return [*replies, await self.run(("BLPOP", key, LEAST_BLOCK_S))]
        await asyncio.sleep(min(max(waited_s / 4, 0.001), 0.25, block_s))
        return [*replies, None]

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def next(self, items: Iterator[T]) -> T | None:
        return await asyncio.to_thread(next, items, None)

    async def shield(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.shield(self.transport.start(work))

    def detach(self, work: Coroutine[Any, Any, Any]) -> None:
        self.transport.start(work)

    async def in_thread(self, work: Callable[[Store], T]) -> T:
        return await self.transport.in_thread(work, self.store)

    async def close(self) -> None:
        await self.transport.close()

    async def _resolve(
        self, commands: Sequence[Command], replies: list[Any], blocks: bool = False
    ) -> list[Any]:
        for resend in self.store.link.resends(commands, replies, self.transport.reconnect):
            await asyncio.sleep(resend.after_s)
            # BLPOP must not wait on the shared connection. Its caller will pop again.
            again = resend.commands[:-1] if blocks else resend.commands
            with resend.noting_doubt():
                server = await self.transport.locate(self.store)
                replies[resend.places] = await server.share(again) + [None] * blocks
        return replies


class AsyncTransport:
    """The connections of a client and those made from it. For one event loop at a time."""

    def __init__(self, database: Database) -> None:
        self._database, self._address = database, database.address
        self._threads = ThreadPoolExecutor(_THREADS, "tallybayes")
        self._loop: asyncio.AbstractEventLoop | None = None
        self._servers: dict[Node, _Server] = {}
        self._lookup: asyncio.Future[Node] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop holds them only weakly

    async def locate(self, store: Store) -> "_Server":
        """The model's server. Callers share one lookup, and go on in the order they came."""
        key = store.key("meta")
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._servers, self._lookup = loop, {}, None
        while self._lookup or not (node := self._address.recall(key)):
            if not self._lookup:
                self._lookup = loop.run_in_executor(None, self._address.locate, key)
                self._lookup.add_done_callback(self._end_lookup)
            await asyncio.shield(self._lookup)
        if node not in self._servers:
            self._servers[node] = _Server(self._address, node)
        return self._servers[node]

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that `close` waits for."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._end_task)
        return task

    async def in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run code that uses the synchronous transport."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def reconnect(self) -> None:
        for server in self._servers.values():
            server.is_stale = True

    async def close(self) -> None:
        """Calls that are under way finish first."""
        if asyncio.get_running_loop() is self._loop:
            while self._tasks:
                await asyncio.wait(self._tasks)
            for server in list(self._servers.values()):
                await server.close()
        self._database.close()

    def _end_lookup(self, lookup: asyncio.Future[Node]) -> None:
        self._lookup = None
        lookup.exception()  # it is no news if all its callers have gone

    def _end_task(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # likewise


class _Server:
    """redis-py's pool for one server, and the queue of the calls that share a pipeline."""

    def __init__(self, address: Address, node: Node) -> None:
        self._address, self._pool = address, address.async_pool(node)
        self.spare_connections = _BLOCKING_CONNECTIONS
        if most := address.max_connections:
            self.spare_connections = min(self.spare_connections, most - _THREADS - 1)
        self._queue: list[tuple[Sequence[Command], asyncio.Future[list[Any]]]] = []
        self._sender: asyncio.Task[None] | None = None
        self.is_stale = False  # then the idle connections are opened afresh

    def share(self, commands: Sequence[Command]) -> asyncio.Future[list[Any]]:
        """Run commands after those of earlier calls. A cancelled caller disturbs no other."""
        self._queue.append((commands, replies := asyncio.get_running_loop().create_future()))
        if not self._sender or self._sender.done():
            self._sender = asyncio.create_task(self._send_queue())
        return replies

    async def block(self, commands: Sequence[Command], block_s: float) -> list[Any]:
        """Run commands that may wait so long, on one of the spare connections."""
        self.spare_connections -= 1
        try:
            return await self._exchange(commands, block_s)
        finally:
            self.spare_connections += 1

    async def close(self) -> None:
        if self._sender:
            await asyncio.wait([self._sender])
        await self._pool.disconnect()

    async def _send_queue(self) -> None:
        while self._queue:
            calls = [call for call in self._queue[:_CALLS_PER_TRIP] if not call[1].cancelled()]
            del self._queue[:_CALLS_PER_TRIP]
            try:
                replies = iter(await self._exchange([c for some, _ in calls for c in some]))
            except Exception as error:
                # Those behind it would each wait as long again. They have not been sent.
                unsent = Unavailable(str(error)) if isinstance(error, Unavailable) else error
                for failed, cause in (calls, error), (self._queue, unsent):
                    for _, result in failed:
                        if not result.done():
                            result.set_exception(copy.copy(cause))  # with no traceback to here
                self._queue = []
                return
            for commands, result in calls:
                answer = list(islice(replies, len(commands)))
                if not result.done():
                    result.set_result(answer)

    async def _exchange(self, commands: Sequence[Command], block_s: float = 0) -> list[Any]:
        """One round trip. An error reply takes its command's place."""
        if self.is_stale:
            self.is_stale = False
            await self._pool.disconnect(inuse_connections=False)
        # hiredis packs them far sooner than redis-py's asyncio pipeline does.
        packed = b"".join(map(pack_command, commands))  # type: ignore[arg-type]
        connection, in_doubt = self._pool.get_available_connection(), False
        try:
            async with asyncio.timeout(self._address.socket_timeout + block_s):
                await self._pool.ensure_connection(connection)
                in_doubt = True
                await connection.send_packed_command(packed, check_health=False)
                return [await _read_reply(connection) for _ in commands]
        except (redis.RedisError, OSError) as error:
            await connection.disconnect(nowait=True)  # it may have stopped before its login
            refused = isinstance(error, redis.BusyLoadingError) and len(commands) == 1
            raise self._address.outage(error, in_doubt and not refused) from None
        finally:
            await self._pool.release(connection)


async def _read_reply(connection: AbstractConnection) -> Any:
    try:
        return await connection.read_response()
    except redis.ResponseError as error:
        return error
