"""The routes that a person reviews by."""

from urllib.parse import quote

import pytest

from support.data import COLOR

SPEC = {**COLOR, "id_field": "id"}


@pytest.mark.parametrize("id", ["T1", "..", "a/b <i>é"])
def test_a_row_is_reviewed_labelled_and_withdrawn(call, real_rig, id):
    rig = real_rig(SPEC)
    m, query = rig.model, f"?id={quote(id, safe='')}"
    with rig.running():
        call("POST", f"{m}/predict", [{"id": each, "color": "red"} for each in (id, "next")])
        page = call("GET", f"{m}/review?limit=1").json
        assert (page["waiting"], page["rows"][0]["id"]) == (2, id)
        rest = call("GET", f"{m}/review?cursor={page['cursor']}").json
        assert ([row["id"] for row in rest["rows"]], rest["cursor"]) == (["next"], None)
        for reviewer, given in ("a", id), ("b", "next"):
            page = call("POST", f"{m}/review?limit=1&reviewer={reviewer}").json
            assert (page["rows"][0]["id"], page["reserved_seconds"]) == (given, 60)
        for reviewer, given in ("b", []), ("a", [id]):
            page = call("POST", f"{m}/review{query}&reviewer={reviewer}").json
            assert [row["id"] for row in page["rows"]] == given
        assert call("POST", f"{m}/review?id=nobody&reviewer=a").json["rows"] == []

        assert call("PUT", f"{m}/ids{query}&wait=1", {"label": "A"}).json["rejected"] == []
        found = call("GET", f"{m}/ids{query}").json
        assert (found["row"], found["label"], found["waiting"]) == ({"color": "red"}, "A", False)
        assert call("DELETE", f"{m}/labels{query}&wait=1").json == {"sent": 1, "rejected": []}
        assert rig.queue == [id, "next"]
        found = call("GET", f"{m}/ids/{quote(id, safe='')}").json
        assert (found["label"], found["answer"]["status"]) == (None, "untrained")
        assert call("DELETE", f"{m}/labels/nobody?wait=1").json["rejected"]
    assert call("GET", f"{m}/ids/nobody").status == 404


def test_bad_requests_name_their_cause(call, real_rig):
    m, plain = real_rig(SPEC).model, real_rig(COLOR).model
    for path in ("review?limit=1001", "review?cursor=x", "dead?cursor=0-0", "inspect?top=0", "ids"):
        assert call("GET", f"{m}/{path}").status == 400
    assert call("POST", f"{m}/review").status == 400
    assert call("GET", f"{plain}/review").status == call("GET", f"{plain}/ids/1").status == 422
    for path in ("review", "dead", "inspect", "spec", "accuracy", "ids/1"):
        assert call("GET", f"nobody/{path}").status == 404


def test_only_the_review_and_admin_tokens_read_rows(start_front, real_rig):
    call, rig = start_front(token="plain", review_token="r", admin_token="a"), real_rig(SPEC)
    rig.ask({"id": "1", "color": "red"})
    reads = [("GET", path) for path in ("review", "ids/1", "ids?id=1", "dead", "inspect")]
    for method, path in [*reads, ("POST", "review?reviewer=x")]:
        for token, status in ("plain", 403), ("r", 200), ("a", 200):
            reply = call(method, f"{rig.model}/{path}", Authorization=f"Bearer {token}")
            assert reply.status == status


def test_dead_letters_come_newest_first_in_pages(call, real_rig):
    rig = real_rig(COLOR)
    rig.learn([{"color": str(n)} for n in range(50)])
    first = call("GET", f"{rig.model}/dead?limit=25").json
    rest = call("GET", f"{rig.model}/dead?limit=25&cursor={first['cursor']}").json
    assert [row["row"] for row in first["rows"] + rest["rows"]] == list(range(50))[::-1]
    assert (first["count"], rest["cursor"], rest["rows"][0]["kind"]) == (50, None, "label")


def test_a_model_shows_its_spec_its_counts_and_its_accuracy(call, real_rig):
    rig = real_rig(COLOR)
    assert call("GET", f"{rig.model}/accuracy").json == {"rows": 0, "points": []}
    rig.learn([{"color": "red", "y": "A"}, {"color": "blue", "y": "B"}] * 20)
    series = call("GET", f"{rig.model}/accuracy").json
    assert [point["rows"] for point in series["points"]] == [10, 20, 30, 40]
    shares = [point["accuracy"] for point in series["points"]]
    assert (shares[-1], sum(shares) / 4) == (1, pytest.approx(rig.status["rolling_accuracy"]))
    assert call("GET", f"{rig.model}/spec").json == rig.spec.stored()
    assert call("GET", f"{rig.model}/inspect?top=1").json["counts"] == [20, 20]


def test_the_models_are_searched_and_paged(call, real_rig):
    first, second = sorted(real_rig(COLOR).model for _ in range(2))

    def names(query):
        return [status["model"] for status in call("GET", f"/v1/models?{query}").json]

    everything = names("")
    assert names("limit=1") == everything[:1]
    assert names(f"after={first}") == everything[everything.index(first) + 1 :]
    assert names(f"search={second.upper()}&limit=5") == [n for n in everything if second in n]
    with call.connect() as connection:
        connection.request("GET", "/v1/models?limit=1")
        assert connection.getresponse().getheader("X-Total-Count") == str(len(everything))


def test_a_model_that_cannot_be_read_is_listed_with_the_reason(call, real_rig):
    broken, sound = sorted((real_rig(COLOR) for _ in range(2)), key=lambda rig: rig.model)
    broken.call("HSET", "meta", "format", 99)
    listed = {each["model"]: each for each in call("GET", "/v1/models").json}
    assert [*listed] == sorted(listed)
    assert listed[broken.model] == {"model": broken.model, **call("GET", broken.model).json}
    assert "99" in listed[broken.model]["error"]
    assert listed[sound.model]["events"] == 0
