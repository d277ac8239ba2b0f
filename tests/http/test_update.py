from support.data import COLOR, T


def test_patch_needs_the_admin_token_and_deletes_nothing_unasked(start_front, real_rig):
    rig, call = real_rig(COLOR | {"history": "1h"}), start_front(token="u", admin_token="a")
    rig.learn(T)

    def patch(body, query="", token="a"):
        return call("PATCH", rig.model + query, body, Authorization=f"Bearer {token}")

    assert patch({"alpha": 2}, token="u").status == 403
    assert patch({"alpha": 2}) == (200, {"model": rig.model, "changes": ["alpha: 1.0 -> 2.0"]})
    assert [patch(bad).status for bad in ({"alpha": -1}, {"features.color": "text"}, [])] == [
        422
    ] * 3
    assert patch({}, "-absent").status == 404
    for query in ("", "?confirm=other"):
        status, refusal = patch({"history": None}, query)
        assert (status, refusal["losses"]) == (409, ["the history is deleted"])
    assert rig.status["history_rows"] == 4
    assert patch({"history": None}, f"?confirm={rig.model}").status == 200
    assert not rig.call("EXISTS", "history")
