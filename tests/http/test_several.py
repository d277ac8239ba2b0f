"""One call to several models."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.data import COLOR
from support.rig import until
from tallybayes.client.core import Caller
from tallybayes.errors import Unavailable

ROWS = [
    {"color": "red", "team": "billing", "ticket": {"urgency": "high"}},
    {"color": "blue", "Team": "sales", "ticket": {"urgency": None}},
    {"color": "blue", "team": " ", "ticket": {"urgency": "low"}},
    {"color": "red", "ticket": {"urgency": "unset"}},
    {"color": ["bad"], "ticket.urgency": "low"},
]


@pytest.fixture
def rigs(real_rig):
    urgency = {"label": "ticket.urgency", "missing": ["unset"]}
    return real_rig(COLOR | {"label": "team"}), real_rig(COLOR | urgency)


@pytest.fixture
def running(rigs):
    with ExitStack() as stack:
        for rig in rigs:
            stack.enter_context(rig.running())
        yield [rig.model for rig in rigs]


def test_each_model_learns_the_rows_that_hold_its_label(call, rigs, running):
    team, urgency = running
    status, reports = call("POST", f"{team},{urgency},{team}/events?wait=1", ROWS)
    found = {
        m: (r["sent"], [(x["row"], x["kind"]) for x in r["rejected"]]) for m, r in reports.items()
    }
    assert (status, found) == (200, {team: (3, [(3, "label")]), urgency: (3, [(4, "value")])})
    assert rigs[0].status["classes"] == {"billing": 1, "sales": 1}
    assert rigs[1].status["classes"] == {"high": 1, "low": 1}
    columns = {"_columns": {"color": ["red", "red"], "team": ["sales", "sales"]}}
    sent = call("POST", f"{team},{urgency}/events", columns)
    assert sent == (202, {team: {"sent": 2}, urgency: {"sent": 0}})


@pytest.mark.parametrize("body", [{"color": "red"}, [{"color": "blue"}, {"color": []}]])
def test_each_model_answers_as_it_would_alone_though_another_fails(call, running, body):
    call("POST", f"{','.join(running)}/events?wait=1", ROWS)
    alone = {model: call("POST", f"{model}/predict?top=1", body).json for model in running}
    status, answers = call("POST", f"nobody,{','.join(running)}/predict?top=1", body)
    failure = answers.pop("nobody")
    assert (status, answers) == (200, alone)
    assert (failure["status"], failure["http_status"]) == ("error", 404)


def test_the_models_are_asked_at_once(start_front, rigs):
    """The first model's predictor runs only once the second model has its request."""
    call, (first, second) = start_front(timeout=20), rigs
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(call, "POST", f"{first.model},{second.model}/predict", ROWS[0])
        until(lambda: first.call("XLEN", "requests") and second.call("XLEN", "requests"))
        with first.running(), second.running():
            assert {answer["status"] for answer in asked.result().json.values()} == {"untrained"}


def test_a_call_fails_if_no_model_answers(start_front, rigs):
    status, error = start_front(timeout=0.02)("POST", f"{rigs[0].model},nobody/predict", ROWS[0])
    assert (status, "no predictor" in error["error"]) == (504, True)
    assert [each["http_status"] for each in error["models"].values()] == [504, 404]


def test_rows_that_one_model_refuses_are_not_passed_off_as_sent(start_front, rigs):
    call, (team, urgency) = start_front(max_backlog=4), rigs
    urgency.send(ROWS[:3])
    status, error = call("POST", f"{team.model},{urgency.model}/events", ROWS)
    assert (status, [each["sent"] for each in error["models"].values()]) == (429, [3, 0])


@pytest.mark.parametrize(
    ("others", "body", "status", "cause"),
    [
        ("nobody", ROWS, 404, "no model nobody;"),
        ("", ROWS, 404, "no model name"),
        ("{}", [["red", "billing"]], 422, "must be objects"),
        ("{}", b"[", 400, "not valid JSON"),
        (",".join(map(str, range(100))), ROWS, 413, "101 models"),
        (",".join(map(str, range(99))), b" " * 400_000, 413, "for 100 models"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_bad_call_sends_nothing(call, rigs, others, body, status, cause):
    reply = call("POST", f"{rigs[0].model},{others.format(rigs[1].model)}/events", body)
    assert (reply.status, cause in reply.json["error"]) == (status, True), reply
    assert [rig.call("XLEN", "events") for rig in rigs] == [0, 0]


def test_tags_are_one_of_the_questions(call, real_rig):
    team, tags = (
        real_rig(COLOR),
        real_rig(COLOR | {"label": "tags", "multilabel": True, "id_field": "id"}),
    )
    both = f"{team.model},{tags.model}"
    rows = [{"color": "red", "y": "A", "tags": ["p", "q"]}, {"color": "blue", "tags": []}] * 3
    with team.running(), tags.running():
        sent = call("POST", f"{both}/events?wait=1", rows).json
        replies = call("POST", f"{both}/predict", {"color": "red", "id": "x"}).json
        saved = call("PUT", f"{tags.model}/ids/x?wait=1", {"label": []})
    assert [report["sent"] for report in sent.values()] == [3, 6]
    assert (replies[team.model]["label"], replies[tags.model]["labels"]) == ("A", ["p", "q"])
    assert (saved.json, tags.status["events"]) == ({"sent": 1, "rejected": []}, 7)


@pytest.mark.faults
def test_no_row_is_refused_for_the_size_of_the_whole_reply(call, real_rig, monkeypatch):
    wide, narrow = real_rig({**COLOR, "max_classes": 1100}), real_rig(COLOR)
    wide.learn([{"color": f"c{n}", "y": f"k{n}"} for n in range(1100)])
    rows = [{"color": f"c{n % 1100}"} for n in range(5000)] + [{"color": {}}]
    labels = [f"k{n % 1100}" for n in range(5000)] + [None]
    with wide.running(), narrow.running():
        status, alone = call("POST", f"{wide.model}/predict?top=1", rows)
        assert (status, [answer.get("label") for answer in alone]) == (200, labels)
        few = call("POST", f"{wide.model}/predict?top=1", rows[-2:]).json
        assert alone[-2:] == few
        both = call("POST", f"{wide.model},{narrow.model}/predict?top=1", rows).json
        assert (both[wide.model], len(both[narrow.model])) == (alone, len(rows))

        ask, asked = Caller.predict_few, []

        async def fail_after_one(*arguments):
            asked.append(1)
            if len(asked) > 1:
                raise Unavailable("Redis is away")
            return await ask(*arguments)

        monkeypatch.setattr(Caller, "predict_few", fail_after_one)
        cut = call("POST", f"{wide.model}/predict?top=1", rows).json
    assert (cut[:500], len(asked)) == (alone[:500], 2)
    assert [answer["error"] for answer in cut[500:]] == ["Redis is away"] * 4501
