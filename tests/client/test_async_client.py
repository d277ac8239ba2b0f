"""`AsyncClient`: its few connections, its failures, and callers that go away."""

import asyncio
import inspect

import pytest

from support.clients import using
from support.data import COLOR, T
from support.rig import Rig
from tallybayes import AsyncClient, Client, InputError, SetupError, Timeout, Unavailable
from tallybayes.client.asynchronous import AsyncChannel, AsyncTransport
from tallybayes.store.database import Store, read_info
from tallybayes_worker.runtime.local_redis import free_port

WITH_IDS = {**COLOR, "id_field": "id"}


def connections(rig):
    return int(read_info(rig.store.link)["total_connections_received"])


async def reaches(rig, stream, entries):
    async with asyncio.timeout(20):
        while rig.call("XLEN", stream) < entries:
            await asyncio.sleep(0.005)


def test_it_has_the_same_methods():
    for name, method in inspect.getmembers(Client, inspect.isfunction):
        if not name.startswith("_") or name == "__init__":
            assert inspect.signature(getattr(AsyncClient, name)) == inspect.signature(method)


def test_a_models_life(rig):
    rig, spec = rig(), {"label": "y", **WITH_IDS}

    async def use(first):
        client = first.for_model(rig.model)
        assert await client.create(spec)
        assert await client.update(spec | {"window": 50}) == ["window: 1000 -> 50"]
        with rig.running():
            assert await client.learn_many(iter(T)) == 4
            await client.wait()
            answers = await client.predict_many([{"id": 1, "color": "red"}, ["blue"]], explain=True)
            assert (answers[0].label, answers[1].explanation is None) == ("A", False)
            await client.label(1, "B")
            await client.wait()
        assert (await client.status())["classes"] == {"A": 3, "B": 2}
        await client.delete()

    using(rig.url, "another", use)
    assert not rig.call("EXISTS", "meta")


def test_thousands_of_concurrent_calls_need_few_connections(real_rig):
    rig = real_rig(WITH_IDS)

    async def use(client):
        await client.learn_many(T[:3])
        await client.learn(["blue"], "B")
        await client.wait()
        before = connections(rig)
        rows = [{"id": n, "color": "red" if n else {"bad": 1}} for n in range(3000)]
        *answers, unsent = await asyncio.gather(
            *map(client.predict, [*rows, {"color": object()}]), return_exceptions=True
        )
        assert (answers[0].status, type(unsent)) == ("error", InputError)
        assert answers[1].probabilities["A"] == pytest.approx(36 / 41)
        assert [answer.id for answer in answers] == [str(n) for n in range(3000)]
        # Concurrent events keep the order of their calls, so each id ends as A.
        await asyncio.gather(*(client.label(n, y) for n in range(1, 300) for y in "BA"))
        await client.forget(1)
        await client.wait()
        assert connections(rig) - before < 12

    with rig.running():
        using(rig.url, rig.model, use, timeout=30)
    assert rig.status["classes"] == {"A": 3 + 298, "B": 1}


@pytest.mark.parametrize(("query", "most"), [("", 9), ("?max_connections=1", 1)])
def test_waiting_predictions_hold_up_nothing(real_rig, query, most):
    unserved, served = real_rig(WITH_IDS), real_rig(COLOR)

    async def use(client):
        before = connections(served)
        waiting = [asyncio.create_task(client.predict_many([{"id": n}])) for n in range(100)]
        await reaches(unserved, "requests", 100)
        await client.learn(["red"], "A")
        assert connections(served) - before <= most
        with served.running():
            assert (await client.for_model(served.model).predict(["red"])).status == "untrained"
        assert not any(task.done() for task in waiting)
        with unserved.running():
            answers = await asyncio.gather(*waiting)
        assert [answer.id for (answer,) in answers] == [str(n) for n in range(100)]

    using(unserved.url + query, unserved.model, use, timeout=60)


def test_cancelled_callers_leave_the_others_their_own_replies(real_rig):
    rig = real_rig(WITH_IDS)

    async def use(client):
        for turns in range(12):
            calls = [asyncio.create_task(client.predict({"id": n})) for n in range(4)]
            others = [client.predict_many([{"id": "gone"}]), client.learn(["red"], "A")]
            gone = [calls.pop(0), *map(asyncio.create_task, others)]
            for _ in range(turns):
                await asyncio.sleep(0)
            for task in gone:
                task.cancel()
            assert [answer.id for answer in await asyncio.gather(*calls)] == ["1", "2", "3"]
            assert (await client.predict_many([{"id": "next"}]))[0].id == "next"

    with rig.running():
        using(rig.url, rig.model, use)


def test_a_timeout_reaches_each_caller_in_a_batch(real_rig):
    rig = real_rig(WITH_IDS)

    async def use(client):
        calls = [client.predict({"id": n}, timeout=0.02) for n in range(3)]
        return await asyncio.gather(*calls, return_exceptions=True)

    errors = using(rig.url, rig.model, use)
    assert [type(error) for error in errors] == [Timeout] * 3
    assert "no predictor is running" in str(errors[0])
    assert rig.call("XLEN", "requests") == 1


def test_a_write_whose_reply_is_lost_is_not_sent_again(real_rig):
    rig = real_rig(COLOR)
    store = Store.open(f"{rig.url}?socket_timeout=0.2&retry_on_timeout=true", rig.model)
    add = ("XADD", store.key("events"), "*", "a", 1)

    async def main():
        channel = AsyncChannel(store, AsyncTransport(store.database))
        lost = asyncio.create_task(channel.pipeline([("CLIENT", "REPLY", "OFF"), add]))
        await reaches(rig, "events", 1)
        errors = await asyncio.gather(lost, channel.run(add), return_exceptions=True)
        assert ([error.in_doubt for error in errors], rig.call("XLEN", "events")) == (
            [True, False],
            1,
        )
        assert await channel.run(add)
        await channel.transport.close()

    asyncio.run(main())


def test_no_server_is_no_doubt():
    with pytest.raises(Unavailable) as failed:
        using(f"redis://127.0.0.1:{free_port()}", "m", lambda client: client.learn(["red"], "A"))
    assert not failed.value.in_doubt


def test_a_restart_between_calls_goes_unnoticed(start_redis, tmp_path_factory):
    socket = tmp_path_factory.mktemp("unix") / "r"
    server = start_redis("--unixsocket", str(socket))

    async def use(client):
        await client.learn_many(T)
        await asyncio.to_thread(server.stop)
        await asyncio.to_thread(server.start)
        await client.learn_many(T)
        Store.open(server.url, "m").link.call("SCRIPT", "FLUSH")
        await client.learn_many(T)

    using(f"unix://{socket}", "m", use)
    assert Rig(server.url, "m").call("XLEN", "events") >= 2
    with pytest.raises(SetupError, match="refused the user name or password"):
        using(f"unix://nobody:wrong@{socket}", "m", use)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_one_client_serves_one_loop_after_another(real_rig):
    rig = real_rig(COLOR)
    client = AsyncClient(rig.url, rig.model)
    for _ in range(2):
        asyncio.run(client.learn(["red"], "A"))
    asyncio.run(client.close())
    assert rig.call("XLEN", "events") == 2
