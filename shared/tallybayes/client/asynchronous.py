"""Joining the single predictions of concurrent callers into one request."""

import asyncio
import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from tallybayes.client.core import (
    MAX_BACKLOG,
    AsyncChannel,
    Caller,
    Publisher,
    RequestOptions,
    as_spec,
    check_number,
)
from tallybayes.data.schema import Features, Table, as_row
from tallybayes.learning.prediction import Prediction, Predictions
from tallybayes.spec import Spec
from tallybayes.store import catalog
from tallybayes.store.async_transport import AsyncTransport
from tallybayes.store.database import PREFIX, Store
from tallybayes.store.status import ModelStatus
from tallybayes.wire import codec


class _Batch:
    def __init__(self) -> None:
        self.rows: list[Features] = []
        self.answers: list[asyncio.Future[Prediction]] = []


class Batcher:
    """Rows that are asked about in the same turn of the event loop travel together."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._open: dict[RequestOptions, _Batch] = {}
        self._tasks: set[asyncio.Task[Predictions]] = set()  # the loop holds them only weakly

    def predict(self, x: Features, options: RequestOptions) -> asyncio.Future[Prediction]:
        """Cancelling the result leaves the other callers' rows alone."""
        row, loop = as_row(x), asyncio.get_running_loop()
        codec.pack([row])  # a row that cannot be sent must fail alone
        if (batch := self._open.get(options)) is None:
            batch = self._open[options] = _Batch()
            task = loop.create_task(self._send(batch, options))
            task.add_done_callback(partial(self._deliver, batch, options))
            self._tasks.add(task)
        batch.rows.append(row)
        batch.answers.append(loop.create_future())
        return batch.answers[-1]

    async def _send(self, batch: _Batch, options: RequestOptions) -> Predictions:
        await asyncio.sleep(0)  # for callers that have just been woken
        del self._open[options]
        return await self._caller.predict_few(batch.rows, options)

    def _deliver(
        self, batch: _Batch, options: RequestOptions, task: asyncio.Task[Predictions]
    ) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            if self._open.get(options) is batch:
                del self._open[options]
            for answer in batch.answers:
                answer.cancel()
        elif error := task.exception():
            for answer in batch.answers:
                if not answer.done():
                    answer.set_exception(error)
            batch.answers.clear()  # the traceback holds the batch, so they would make a cycle
        else:
            for answer, prediction in zip(batch.answers, task.result(), strict=True):
                if not answer.done():
                    answer.set_result(prediction)


# `Client` for asyncio.


class AsyncClient:
    """The methods of `Client`, awaitable, for use on one event loop at a time.

    However many calls wait, it needs only a few connections, and no wait holds up another call.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        timeout: float = 5.0,
        prefix: str = PREFIX,
        max_backlog: int = MAX_BACKLOG,
    ) -> None:
        self.timeout = check_number("timeout", timeout, least=0)
        self._owns_connections = True
        store = Store.open(url, model, prefix)
        self._bind(AsyncChannel(store, AsyncTransport(store.database.address)), max_backlog)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._owns_connections:
            await self._channel.transport.close()
            self._channel.store.link.close()

    def for_model(self, name: str) -> Self:
        other, store = copy.copy(self), Store(self._channel.store.database, name)
        other._owns_connections = False
        other._bind(AsyncChannel(store, self._channel.transport), self._publisher.max_backlog)
        return other

    async def create(self, spec: Spec | Mapping[str, Any]) -> bool:
        self._publisher.spec = None
        return (await self._channel.in_thread(partial(catalog.create, spec=as_spec(spec))))[1]

    async def update(self, spec: Spec | Mapping[str, Any]) -> list[str]:
        return await self._channel.in_thread(partial(catalog.update, spec=as_spec(spec)))

    async def status(self) -> dict[str, Any]:
        return (await self._channel.in_thread(ModelStatus.read)).to_dict()

    async def delete(self) -> None:
        self._publisher.spec = None
        await self._channel.in_thread(catalog.delete)

    async def learn(self, x: Features, y: object = None) -> None:
        await self._publisher.learn(x, y)

    async def learn_many(self, rows: Table) -> int:
        return await self._publisher.learn_many(rows)

    async def label(self, id: str | int, label: object) -> None:
        await self._publisher.label(id, label)

    async def forget(self, id: str | int) -> None:
        await self._publisher.forget(id)

    async def wait(self, timeout: float | None = None) -> None:
        await self._publisher.wait(timeout)

    async def predict(
        self,
        x: Features,
        *,
        explain: bool = False,
        timeout: float | None = None,
        top: int | None = None,
        keep: bool = True,
    ) -> Prediction:
        return await self._batcher.predict(
            x, RequestOptions.of(explain, timeout, self.timeout, top, keep)
        )

    async def predict_many(
        self,
        rows: Table,
        *,
        explain: bool = False,
        timeout: float | None = None,
        top: int | None = None,
        keep: bool = True,
    ) -> Predictions:
        options = RequestOptions.of(explain, timeout, self.timeout, top, keep)
        return await self._caller.predict_many(rows, options)

    def _bind(self, channel: AsyncChannel, max_backlog: float) -> None:
        self._channel, self._publisher = channel, Publisher(channel, max_backlog)
        self._caller = Caller(channel)
        self._batcher = Batcher(self._caller)
