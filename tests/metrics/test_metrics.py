"""`/metrics` and `/healthz`."""

import gzip
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from support.data import COLOR, T
from support.processes import fetch, samples
from support.rig import Rig
from tallybayes import SetupError
from tallybayes_worker import metrics
from tallybayes_worker.handlers.predictor import Predictor
from tallybayes_worker.handlers.trainer import Trainer
from tallybayes_worker.runtime.local_redis import free_port
from tallybayes_worker.runtime.meters import CLASS_SERIES


@contextmanager
def served(*workers):
    port = free_port()
    with metrics.serving(workers, "127.0.0.1", port):
        yield f"http://127.0.0.1:{port}"


def page(*workers):
    with served(*workers) as url:
        return fetch(f"{url}/metrics")


def declared(text):
    return [line for line in text.splitlines() if line.startswith("# TYPE")]


def test_figures(real_rig):
    rig = real_rig({"features": {"color": "categorical", "size": "categorical"}})
    rig.learn(T, {"color": "red", "extra": 1}, T)
    rig.ask({"color": "green", "extra": 1})
    rig.ask([{"color": "blue"}] * 20 + [{"color": "pink"}, {"color": {}}])
    expected = {
        ("redis_up",): 1,
        ("rolling_accuracy",): 5 / 8,
        ("rolling_majority_accuracy",): 6 / 8,
        ("rolling_precision", "A"): 5 / 7,
        ("rolling_recall", "B"): 0,
        ("scored_total",): 8,
        ("correct_total",): 5,
        ("events_total", "rejected"): 1,
        ("dead_letters_total", "label"): 1,
        ("requests_total", "ok"): 20,
        ("requests_total", "inconclusive"): 2,
        ("requests_total", "error"): 1,
        ("request_seconds_count",): 2,
        ("answers_total", "A"): 2,
        ("answers_total", "B"): 20,
        ("unseen_values_total", "color", "trainer"): 2,
        ("unseen_values_total", "color", "predictor"): 2,
        ("missing_values_total", "size", "predictor"): 22,
        ("rows_total", "predictor"): 22,
        ("ignored_fields_total", "predictor"): 1,
        ("unknown_fields_total", "extra", ""): 2,
        ("workers", "trainer"): 1,
    }
    found = samples(page(rig.trainer, rig.predictor))
    assert {key: found[key] for key in expected} == expected


def test_own_counters_add_up_and_shared_figures_agree(real_rig):
    rig = real_rig(COLOR)
    other = rig.worker(Trainer)
    rig.learn(T)
    rig.send(T, T)
    rig.drain(other)
    pages = [samples(page(worker)) for worker in (rig.trainer, other, rig.worker(Predictor))]
    assert [found.get(("scored_total",)) for found in pages] == [4, 8, None]
    assert {found["rolling_accuracy",] for found in pages} == {rig.status["rolling_accuracy"]}


def test_classes_get_a_bounded_number_of_series_and_stay_text(real_rig):
    rig, odd = real_rig(COLOR), 'a"} 1\n\\x'
    rig.learn([[n, f"class {n}"] for n in range(80)] * 2, [["odd", odd]] * 3)
    rig.ask([[n] for n in range(80)])
    found = samples(page(rig.trainer, rig.predictor))
    assert sum(key[0] == "rolling_recall" for key in found) == CLASS_SERIES
    assert sum(key[0] == "answers_total" for key in found) == CLASS_SERIES + 1
    assert ("rolling_recall", odd) in found


def test_weights_get_a_bounded_number_of_series(real_rig):
    rig = real_rig({"features": {f"f{n}": "categorical" for n in range(70)}})
    rig.learn([[n % 2] * 70 + [n % 2 if n % 5 else 1 - n % 2] for n in range(120)])
    found, learned = samples(page(rig.trainer)), rig.stored.describe(1)
    assert sum(key[0] == "feature_weight" for key in found) == 50
    assert found["feature_weight", "f0"] == learned["weights"]["f0"] < 1
    assert found["prior_weight",] == learned["prior_weight"]


def test_a_scrape_works_while_redis_is_down_and_declares_every_metric(real_rig):
    lonely = Rig(f"redis://127.0.0.1:{free_port()}", "m").predictor
    text, rig = page(lonely), real_rig(COLOR)
    assert samples(text)["redis_up",] == 0
    rig.learn(T)
    assert declared(text) == declared(page(rig.trainer))


def test_the_page_is_valid_in_the_form_that_prometheus_asks_for(real_rig):
    rig = real_rig(COLOR | {"id_field": "id", "precision": 0.9})
    rig.learn(T)
    rig.ask({"color": "red", 'a"\n': 1})
    headers = {"Accept": "application/openmetrics-text; version=1.0.0", "Accept-Encoding": "gzip"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with served(rig.trainer, rig.predictor) as url:
        body = opener.open(urllib.request.Request(f"{url}/metrics", headers=headers)).read()
    found = {
        f.name: f.samples for f in text_string_to_metric_families(gzip.decompress(body).decode())
    }
    assert found["tallybayes_model_events"][0].value == 4
    assert found["tallybayes_unknown_fields"][0].labels["field"] == 'a"'


def test_healthz_says_whether_the_loop_turns(real_rig):
    rig = real_rig(COLOR)
    with served(rig.trainer) as url:
        rig.trainer.beat -= metrics.STUCK_AFTER_S + 1
        with pytest.raises(urllib.error.HTTPError, match="503"):
            fetch(f"{url}/healthz")
        rig.trainer.step()
        assert fetch(f"{url}/healthz") == "ok\n"


def test_a_port_that_is_taken(real_rig):
    rig = real_rig(COLOR)
    with served(rig.trainer) as url, pytest.raises(SetupError, match="--metrics-port"):
        metrics.serving([rig.trainer], "127.0.0.1", int(url.rpartition(":")[2])).__enter__()


def test_a_withdrawal_lengthens_the_queue_and_lowers_no_counter(real_rig):
    rig = real_rig({**COLOR, "id_field": "id"})
    rig.ask({"id": 1, "color": "red"})
    rig.learn({"id": 1, "y": "A"})
    rig.client.withdraw(1)
    rig.drain()
    text = page(rig.trainer)
    assert rig.status["served_scored"] == 0
    for name in ("served_scored_total", "review_waiting"):
        assert f'tallybayes_{name}{{model="{rig.model}"}} 1.0' in text
