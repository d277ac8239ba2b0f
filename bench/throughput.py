"""Events and answers a second, beside the peers."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic_core import to_json

from bench import peers
from bench.data import Data
from bench.report import Trial, medians, print_table, timed
from bench.service import Live, Service

_USUAL_EVENTS = 5000

_RIVER = "River CategoricalNB + GaussianNB"

COMPARISONS = [
    ("backlog of msgpack events", _RIVER),
    ("backlog of plain-field events", _RIVER),
    ("backlog of JSON events", _RIVER),
    ("backlog of JSON events", "the same, skipping probabilities"),
    ("backlog of JSON events", "River's compiled Hoeffding tree, numbers only"),
    ("backlog of msgpack events", "one MULTI of HINCRBYs per event"),
    ("JSON events, sent meanwhile", _RIVER),
    ("`learn_many` of a DataFrame", "scikit-learn `partial_fit`"),
    ("`learn_many` of a DataFrame", "Vowpal Wabbit, from a file"),
    ("backlog of text events", "River BagOfWords + MultinomialNB"),
    ("`predict_many` of a DataFrame", "scikit-learn `predict`"),
    ("backlog of msgpack events", "the same with equal weights"),
    ("`learn_many` of a DataFrame", "`learn_many` with equal weights"),
    ("backlog of events with ids", "backlog of msgpack events"),
    ("`learn_many` with ids", "`learn_many` of a DataFrame"),
]


def our_trials(stack: ExitStack, service: Service, table: Data, text: Data) -> dict[str, Trial]:
    """Each gives rows a second."""
    with_ids = table.frame.assign(id=[f"id-{n}" for n in range(len(table.frame))])
    plain = stack.enter_context(service.model(table.spec(), "serve"))
    ids = stack.enter_context(service.model(table.spec(id_field="id"), "trainer"))
    words = stack.enter_context(service.model(text.text_spec(), "trainer"))
    equal = stack.enter_context(service.model(table.spec(weights="equal"), "trainer"))
    send_json = partial(plain.send_each, table.rows, "_json", to_json)
    return {
        "backlog of events with ids": draining(
            ids, table, partial(ids.send_each, with_ids.to_dict("records"))
        ),
        "backlog of text events": draining(words, text, partial(words.send_each, text.rows)),
        "backlog of msgpack events": draining(plain, table, partial(plain.send_each, table.rows)),
        "the same with equal weights": draining(equal, table, partial(equal.send_each, table.rows)),
        "`learn_many` with equal weights": learning(
            equal, table, partial(equal.client.learn_many, table.frame)
        ),
        "backlog of JSON events": draining(plain, table, send_json),
        "backlog of plain-field events": draining(
            plain, table, partial(plain.send_fields, table.rows)
        ),
        "JSON events, sent meanwhile": learning(plain, table, send_json),
        "`learn_many` with ids": learning(ids, table, partial(ids.client.learn_many, with_ids)),
        "`learn_many` of a DataFrame": learning(
            plain, table, partial(plain.client.learn_many, table.frame)
        ),
        "`predict_many` of a DataFrame": _rate(
            table, lambda: plain.client.predict_many(table.features).labels
        ),
    }


def run(service: Service, table: Data, text: Data, runs: int) -> None:
    with ExitStack() as stack, TemporaryDirectory() as folder:
        ours = our_trials(stack, service, table, text)
        rates = medians(ours | _peers(service, table, text, Path(folder)), runs)
        *_, plain, _, words, _ = service.models
        scores = [
            f"{live.status['correct']:,} of {live.status['events']:,}" for live in (plain, words)
        ]
    print_table(
        f"Throughput: {table.name} and {text.name} (right: {'; '.join(scores)})",
        ["work", "rows a second", "beside", "rows a second", "ratio"],
        [
            (
                work,
                f"{rates[work]:,.0f}",
                peer,
                f"{rates[peer]:,.0f}",
                f"{rates[work] / rates[peer]:.2f}",
            )
            for work, peer in COMPARISONS
        ],
    )


def learning(live: Live, data: Data, send: Callable[[], object]) -> Trial:
    """From the first row encoded to the last one committed, on an empty model."""

    def trial() -> float:
        live.reset()
        seconds = timed(lambda: (send(), live.await_drained()))
        assert live.status["events"] == len(data.frame)
        return len(data.frame) / seconds

    return trial


def draining(live: Live, data: Data, send: Callable[[], object]) -> Trial:
    """One entry for each row, all waiting in Redis, as a peer's rows wait in memory."""

    def trial() -> float:
        live.reset()
        (worker,) = live.workers
        worker.send_signal(signal.SIGSTOP)
        try:
            send()
        finally:
            seconds = timed(lambda: (worker.send_signal(signal.SIGCONT), live.await_drained()))
        assert live.status["events"] == len(data.frame)
        return len(data.frame) / seconds

    return trial


def _peers(service: Service, table: Data, text: Data, folder: Path) -> dict[str, Trial]:
    def usual() -> float:
        return _USUAL_EVENTS / timed(peers.hincrby_worker(table, service.redis, _USUAL_EVENTS))

    scikit = peers.Scikit(table)
    return {
        _RIVER: _rate(table, peers.river_bayes(table, normalised=True)),
        "the same, skipping probabilities": _rate(
            table, peers.river_bayes(table, normalised=False)
        ),
        "River's compiled Hoeffding tree, numbers only": _rate(table, peers.river_tree(table)),
        "River BagOfWords + MultinomialNB": _rate(text, peers.river_text(text)),
        "one MULTI of HINCRBYs per event": usual,
        "scikit-learn `partial_fit`": _rate(table, scikit.learn),
        "scikit-learn `predict`": _rate(table, scikit.predict),
        "Vowpal Wabbit, from a file": _rate(table, peers.vowpal_wabbit(table, folder)),
    }


def _rate(data: Data, work: Callable[[], object]) -> Trial:
    return lambda: len(data.frame) / timed(work)
