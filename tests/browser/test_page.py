"""The page, driven as a person would drive it."""

import re

from playwright.sync_api import expect

from tallybayes.store.database import Store

SPEC = {
    "label": "team",
    "id_field": "ticket",
    "min_confidence": 0.9999,
    "features": {"subject": "text", "seats": "gaussian"},
}
TAUGHT = {
    "billing": "refund the invoice",
    "accounts": "forgot my password",
    "engineering": "the export crashes",
    "sales": "quote for seats",
}
WAITING = ["Refund, please", "my password", "it crashes"]
REVIEW = "#/models/desk/review"
HTML = '<img src="x" onerror="document.title=1"><script>document.title=1</script>'


def start_desk(site, waiting=WAITING, taught=TAUGHT, spec=SPEC, **variables):
    """A model whose queue holds T1, T2 and so on."""
    client = site.create("desk", spec)
    site.serve(**variables)
    for label, subject in taught.items():
        client.learn({"subject": subject}, label)
    client.wait()
    for number, subject in enumerate(waiting, 1):
        client.predict({"ticket": f"T{number}", "subject": subject}, timeout=30)
    return client


def shows(page, ticket):
    expect(page.locator("main:not([aria-busy]) article h2")).to_have_text(ticket)


def press(page, key, then):
    page.keyboard.press(key)
    shows(page, then)


def label_of(client, ticket):
    return client.get(ticket)["label"]


def test_labelling_by_keyboard_with_undo_skip_and_forget(site):
    client = start_desk(site, [*WAITING, "a contract", "spam"])
    page = site.open(REVIEW)
    shows(page, "T1")
    expect(page.locator("mark")).to_have_text(["Refund"])
    expect(page.locator(".choices button")).to_have_count(3)
    press(page, "1", then="T2")
    expect(page.get_by_role("status")).to_have_text("Saved T1 as billing")
    assert label_of(client, "T1") == "billing"

    press(page, "ArrowLeft", then="T1")
    assert label_of(client, "T1") is None
    assert client.status()["events"] == len(TAUGHT)
    page.keyboard.type("SAL")
    press(page, "Enter", then="T2")
    assert label_of(client, "T1") == "sales"

    press(page, "ArrowRight", then="T3")
    press(page, "ArrowLeft", then="T2")
    press(page, "ArrowRight", then="T3")
    press(page, "ArrowRight", then="T4")

    page.keyboard.type("tier 2\n")
    expect(page.get_by_role("dialog")).to_contain_text("Add the class “tier 2”?")
    page.keyboard.press("Escape")
    expect(page.locator("dialog")).to_have_count(0)
    assert label_of(client, "T4") is None
    page.keyboard.press("Enter")
    press(page, "Enter", then="T5")
    assert label_of(client, "T4") == "tier 2"

    page.keyboard.press("Delete")
    page.keyboard.press("Enter")
    expect(page.locator("main:not([aria-busy])")).to_contain_text("You have reached the end")
    assert client.get("T5") is None
    press(page, "ArrowRight", then="T2")
    expect(page.get_by_text("2 waiting")).to_be_visible()


def test_an_empty_model_gets_its_first_classes(site):
    client = start_desk(site, taught={})
    page = site.open(REVIEW)
    shows(page, "T1")
    page.keyboard.type("billing\n")
    press(page, "Enter", then="T2")
    press(page, "1", then="T3")
    press(page, "Control+z", then="T2")
    press(page, "1", then="T3")
    assert client.status()["classes"] == {"billing": 2}


def test_a_new_model_offers_the_classes_of_its_parent(site):
    parent = site.create("all", SPEC)
    parent.learn_many([{"subject": subject, "team": team} for team, subject in TAUGHT.items()])
    site.serve()
    parent.wait()
    client = site.create("desk", SPEC | {"parent": "all"})
    client.predict_many([{"ticket": f"T{n}", "subject": "refund"} for n in (1, 2)], timeout=30)
    page = site.open(REVIEW)
    shows(page, "T1")
    press(page, "1", then="T2")
    assert label_of(client, "T1") == "billing"


def test_tags_are_toggled(site):
    client = start_desk(site, taught={}, spec=SPEC | {"multilabel": True})
    client.learn_many([{"subject": subject, "team": [tag]} for tag, subject in TAUGHT.items()])
    client.wait()
    page = site.open(REVIEW)
    chosen = page.get_by_role("button", pressed=True)

    def clear():
        for text in chosen.all_inner_texts():
            page.keyboard.press(text[-1])
        expect(chosen).to_have_count(0)

    shows(page, "T1")
    clear()
    page.keyboard.type("1sales\nurgent\n\n")
    expect(chosen).to_have_count(3)
    press(page, "Enter", then="T2")
    assert sorted(label_of(client, "T1")) == ["billing", "sales", "urgent"]
    clear()
    press(page, "Enter", then="T3")
    assert label_of(client, "T2") == []

    page.get_by_role("link", name="Try it").click()
    page.get_by_label("subject").fill("refund the invoice")
    expect(page.locator(".bars li").first).to_contain_text("billing")
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("section", has_text="mistakes")).to_contain_text("urgent missed")


def test_an_audit_looks_like_any_other_row(site):
    client = start_desk(site, ["refund the invoice"], spec=SPEC | {"min_confidence": 0, "audit": 1})
    assert client.status()["audits_asked"] == 1
    page = site.open(REVIEW)
    shows(page, "T1")
    assert not re.search(r"audit|\bok\b|%|0\.\d", page.locator("main").inner_html(), re.I)


def test_two_reviewers_get_different_rows(site):
    start_desk(site)
    first = site.open(REVIEW)
    shows(first, "T1")
    second = site.open(REVIEW)
    shows(second, "T2")
    press(first, "ArrowRight", then="T3")
    with second.expect_response(re.compile("review.*id=T2")):  # it renews T2, though T1 is free
        pass
    with first.expect_response(re.compile("limit=0")):
        first.get_by_role("link", name="Overview").click()
    third = site.open(REVIEW)
    shows(third, "T1")
    press(third, "1", then="T3")
    shows(second, "T2")


def test_html_stays_text_in_every_view(site):
    client = start_desk(site, [], TAUGHT | {HTML: "onerror title"})
    client.predict({"ticket": HTML, "subject": HTML, HTML: 1})
    client.learn({"seats": HTML}, "sales")
    page = site.open(REVIEW)
    shows(page, HTML)
    expect(page.locator(".prose")).to_have_text(HTML)
    expect(page.locator(".choices")).to_contain_text(HTML)
    expect(page.locator("main img, main script")).to_have_count(0)
    page.get_by_role("link", name="Overview").click()
    for title in ("Classes", "Telling words", "Unknown fields", "Dead letters"):
        expect(page.locator("section", has_text=title)).to_contain_text("<img src=")
    expect(page.locator("main img, main script")).to_have_count(0)
    page.get_by_role("link", name="Try it").click()
    page.get_by_label("subject").fill(HTML)
    expect(page.locator(".verdict bdi")).to_have_text(HTML)
    expect(page.locator("main img, main script")).to_have_count(0)

    headers = page.reload().headers
    assert "default-src 'none'" in headers["content-security-policy"]
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert "unsafe" not in headers["content-security-policy"]


def test_a_wrong_token_and_then_the_right_one(site):
    tokens = {"TALLYBAYES_HTTP_TOKEN": "plain-secret", "TALLYBAYES_HTTP_REVIEW_TOKEN": "a-secret"}
    client = start_desk(site, **tokens)
    page = site.open(REVIEW)
    for token, refusal in [("wrong-secret", "is wrong"), ("plain-secret", "REVIEW_TOKEN")]:
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(f"{token}\n")
        expect(page.locator("form .warning")).to_contain_text(refusal)
    page.keyboard.type("a-secret\n")
    shows(page, "T1")
    press(page, "1", then="T2")
    assert label_of(client, "T1") == "billing"
    page.reload()
    expect(page.locator("article")).to_be_visible()
    assert not [url for url in [*site.requested, page.url] if "secret" in url]


def test_redis_goes_away_and_comes_back(site):
    client = start_desk(site)
    page = site.open(REVIEW)
    shows(page, "T1")
    site.redis.stop()
    page.keyboard.press("1")
    expect(page.get_by_role("status")).to_contain_text("Not saved")
    expect(page.get_by_role("alert")).to_contain_text("Check that Redis is running")
    shows(page, "T1")
    late = site.open("#/models/desk")
    expect(late.get_by_role("alert")).to_contain_text("Trying again")

    site.redis.start()
    expect(page.locator(".banner")).to_be_hidden()
    expect(late.get_by_role("heading", name="Classes")).to_be_visible()
    client.predict({"subject": "are the workers back?"}, timeout=30)
    assert label_of(client, "T1") is None
    press(page, "1", then="T2")
    assert label_of(client, "T1") == "billing"


def test_the_list_is_paged_and_searched_and_a_model_updates_by_itself(site):
    site.serve()
    page = site.open()
    expect(page.get_by_text("No models yet")).to_be_visible()
    clients = [site.create(f"shop{number:02}", SPEC) for number in range(60)]
    expect(page.get_by_text("1–50 of 60")).to_be_visible()
    page.get_by_role("button", name="Next").press("Enter")
    expect(page.locator("tbody tr")).to_have_count(10)
    page.keyboard.type("/p07")
    expect(page.locator("tbody a")).to_have_text(["shop07"])
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing learned yet")).to_be_visible()
    clients[7].learn_many([{"subject": s, "team": team} for team, s in TAUGHT.items()] * 50)
    expect(page.locator(".figures dd").first).to_have_text("200")
    expect(page.locator(".plot polyline")).to_be_attached()
    expect(page.locator(".words")).to_contain_text("refund")
    page.go_back()
    expect(page.locator("tbody a")).to_have_text(["shop07"])


def test_a_pause_shows_with_its_reason(site):
    spec = {"label": "team", "features": {"subject": "text"}}
    client, store = site.create("desk", spec), Store.open(site.redis.url, "desk")
    store.link.call("SET", store.key("changes"), "damage")
    client.learn({"subject": "refund"}, "billing")
    site.serve()
    expect(site.open().locator("tbody .warning")).to_contain_text(["Paused by a trainer: "])


def test_trying_a_row_records_nothing(site):
    client = start_desk(site, [])
    page = site.open("#/models/desk/try")
    expect(page.get_by_label("subject")).to_be_focused()
    page.keyboard.type("I forgot it")
    expect(page.locator(".verdict")).to_contain_text("accounts")
    expect(page.locator("mark")).to_have_text(["forgot"])
    page.keyboard.press("Tab")
    page.keyboard.type("many")
    expect(page.locator(".warning")).to_contain_text("seats")
    status = client.status()
    assert (status["served"], status["ids"], status["events"]) == (0, 0, len(TAUGHT))


def test_a_long_mail_fits_a_phone(site):
    start_desk(site, ["refund " + "x" * 500 + "\nand so on" * 300])
    page = site.open(REVIEW, viewport={"width": 360, "height": 700})
    shows(page, "T1")
    expect(page.locator(".choices button").last).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_demo_prints_an_address_with_rows_to_review(browser, spawn, binary):
    demo = spawn("demo", "--http", 0, "--seconds", 0).await_log("Ctrl-C")
    with browser.new_page() as page:
        page.goto(re.search(r"http://\S+/review", demo.log)[0])
        expect(page.locator(".choices button")).to_have_count(3)
    assert demo.end() == 0


def test_a_model_that_cannot_be_read_is_listed_with_the_reason(site):
    site.create("sound", SPEC)
    site.create("broken", SPEC)
    site.serve()
    store = Store.open(site.redis.url, "broken")
    store.link.call("HSET", store.key("meta"), "format", 99)
    page = site.open("#/")
    expect(page.get_by_role("row").filter(has_text="broken")).to_contain_text("99")
    expect(page.get_by_role("link", name="sound")).to_be_visible()
