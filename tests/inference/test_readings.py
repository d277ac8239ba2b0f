"""Before a column is left out or given a kind, its other readings are tried against the label."""

import random
import tomllib
from datetime import date, timedelta
from string import ascii_lowercase

import pandas as pd
import pytest

from tallybayes import InputError, Model, Spec
from tallybayes.data.schema import Schema

FIRMS = {
    "food": ["bakery", "grocer", "diner"],
    "travel": ["railway", "airline", "ferry"],
    "tools": ["hardware", "timber", "welder"],
}


def letters(chance, count):
    return "".join(chance.choices(ascii_lowercase, k=count))


def table(make, name="x", rows=450):
    """A column `make(chance, label)`, beside one that tells nothing."""
    chance = random.Random(2)
    labels = chance.choices(list(FIRMS), k=rows)
    return [{name: make(chance, y), "desk": chance.choice("ab"), "y": y} for y in labels]


def accuracy(rows):
    """On the last third, of a model that is given the raw values, as a live one is."""
    cut = 2 * len(rows) // 3
    model = Model(Spec.infer(rows[:cut], "y"))
    model.learn_many(rows[:cut])
    answers = model.predict_many(rows[cut:])
    assert answers == [model.predict_one(row) for row in rows[cut:]]
    return sum(a == row["y"] for a, row in zip(answers, rows[cut:], strict=True)) / len(answers)


@pytest.fixture
def evaluate(cli, tmp_path):
    def run(rows, *flags):
        pd.DataFrame(rows).to_csv(path := tmp_path / "t.csv", index=False)
        return cli("evaluate", path, "--label", "y", "--json", *flags)

    return run


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("memo", "POS/{firm}#{number}"),
        ("memo", "{noise}{firm}{number}"),
        ("page", "https://www.{firm}.test/item?q={noise}"),
        ("from", "{noise}@{firm}.test"),
        ("tags", "{noise};{firm};new"),
        ("Name", "{firm} {noise}"),
        ("page", "https://shop.test/" + "catalogue/" * 60 + "{firm}/{noise}"),
        ("body", "Dear customer, thank you for writing. " * 40 + "{firm} {noise}"),
        ("body", "=" * 1200 + "{firm}"),
    ],
    ids=lambda value: value[:20],
)
def test_the_parts_of_a_value_are_read(name, form):
    def make(chance, y):
        firm = chance.choice(FIRMS[y])
        return form.format(firm=firm, noise=letters(chance, 5), number=chance.randrange(10**5))

    assert accuracy(table(make, name)) > 0.95


def test_the_parts_are_read_in_a_file_that_is_sorted_by_them():
    rows = table(lambda c, y: f"{letters(c, 1)}{c.choice(FIRMS[y])}*{c.randrange(10**6)}")
    assert Spec.infer(sorted(rows, key=lambda row: row["x"]), "y").features["x"].kind == "text"


def test_parts_that_tell_something_outweigh_a_header_that_says_id():
    def make(chance, y):
        firm = chance.choice(FIRMS[y if chance.random() < 0.7 else chance.choice(list(FIRMS))])
        return f"{firm}-{chance.randrange(10**6)}"

    assert accuracy(table(make, "product_id")) > 0.7


def test_a_category_becomes_text_if_its_rare_values_share_words():
    def make(chance, y):
        branch = chance.randrange(500) if chance.random() < 0.4 else 0
        return f"{chance.choice(FIRMS[y])}/{branch}"

    assert accuracy(table(make)) > 0.95


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("x", lambda c, y: f"{c.getrandbits(32):08x}-{c.getrandbits(64):016x}"),
        ("x", lambda c, y: f"{letters(c, 6)}@{c.choice(FIRMS['food'])}.test"),
        ("Name", lambda c, y: f"{c.choice(['Ann', 'Bo', 'Cy'])} {letters(c, 6)}"),
        ("x", lambda c, y: f"T-{list(FIRMS).index(y)}{c.randrange(10**5):05}"),
        ("x", lambda c, y: f"scans/{y}_{c.randrange(10**6)}.png"),
        ("case_id", lambda c, y: f"{FIRMS[y][0]}-{c.randrange(10**6)}"),
        ("x", lambda c, y: y.upper()),
        ("x", lambda c, y: f"{c.randrange(24)}:{c.randrange(60):02}"),
    ],
    ids=["hash", "address", "person", "serial", "path", "prefix", "label", "time"],
)
def test_ids_and_leaks_stay_out(name, make):
    assert list(Spec.infer(table(make, name), "y").features) == ["desk"]


def test_ids_in_a_file_that_is_sorted_by_class_stay_out():
    rows = sorted(table(lambda *_: ""), key=lambda row: row["y"])
    for n, row in enumerate(rows):
        row["x"] = "k" + "".join(ascii_lowercase[int(digit)] for digit in f"{n:04}")
    assert list(Spec.infer(rows, "y").features) == ["desk"]


@pytest.mark.parametrize("codes", [70, 3000])
def test_close_postcodes_go_together(codes):
    rows = table(lambda c, y: f"{3000 * list(FIRMS).index(y) + c.randrange(codes):05}", "zip")
    assert accuracy(rows) > 0.85


def test_many_categories_get_less_smoothing():
    chance = random.Random(0)
    shops = [int(150 * chance.random() ** 2) for _ in range(700)]
    rows = [{"shop": f"shop{shop}", "y": f"account {shop % 25}"} for shop in shops]
    assert Spec.infer(rows, "y").features["shop"].alpha < 1


@pytest.mark.parametrize("negative", ["({})", "{}-", "\u2212{}"])
def test_negatives_as_accountants_write_them(negative):
    def make(form):
        return lambda c, y: (form if y == "food" else "{}").format(c.randrange(500, 9000) / 100)

    plain, written = table(make("-{}")), table(make(negative))
    models = [Model(Spec.infer(rows, "y")) for rows in (plain, written)]
    for model, rows in zip(models, (plain, written), strict=True):
        model.learn_many(rows)
    assert models[0].predict_proba_many(plain) == models[1].predict_proba_many(written)


def test_a_mark_for_missing_that_looks_like_a_negative_stays_a_mark():
    spec = Spec.of({"label": "y", "missing": ["(1)"], "features": {"x": "gaussian"}})
    assert [Schema(spec, labelled=False).parse_one([x]).values for x in ("(1)", -1, "(2)")] == [
        {},
        {"x": -1},
        {"x": -2},
    ]


def test_numbers_that_only_the_file_reader_takes_get_a_note(evaluate):
    result = evaluate(table(lambda c, y: f"({c.uniform(1e3, 9e3):,.2f})" if y == "food" else 5.5))
    assert "the numbers in 'x' are put in plain form, as `publish`" in result.err
    assert result.json["classes"]["food"]["recall"] > 0.95


@pytest.mark.parametrize("form", ["{0}:{2:02}", "{0:02}:{2:02}:07", "{1}:{2:02} {3}"])
def test_a_time_of_day(form):
    def make(chance, y):
        hour = 3 * chance.randrange(8) + list(FIRMS).index(y)
        return form.format(hour, hour % 12 or 12, chance.randrange(60), "AM" if hour < 12 else "PM")

    assert accuracy(table(make)) > 0.95


def dated(form, days=range(700)):
    def make(chance, y):
        day = date(2023, 1, 2) + timedelta(chance.choice(days))
        return day.strftime(form) if day.weekday() % 3 == list(FIRMS).index(y) else make(chance, y)

    return table(make)


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y", "%m/%d/%y 10:30", "%d.%m.%Y", "%b %d, %Y", "%Y%m%d103000"]
)
def test_dates_whose_order_the_column_settles(form):
    assert accuracy(dated(form)) == 1


def test_dates_whose_order_is_open_are_left_out_with_the_reason(evaluate):
    said = evaluate(dated("%d/%m/%Y", days=range(11))).err
    assert "'x' is left out: it holds dates, and they do not settle whether the day" in said


def test_the_day_of_the_month():
    def make(chance, y):
        day = 1 + 9 * list(FIRMS).index(y) + chance.randrange(2)
        return date(chance.choice([2023, 2024]), chance.randint(1, 12), day).isoformat()

    assert accuracy(table(make)) > 0.95


def test_a_label_that_is_written_twice(cli, tmp_path):
    rows = table(lambda chance, y: chance.choice(FIRMS[y]))
    lines = [f"{row['y']},{row['x']},{row['y']}" for row in rows]
    (path := tmp_path / "t.csv").write_text("\n".join(["y,x,y", *lines]))
    for flags in ([], ["--columns", "y,x,again"]):
        spec = cli("evaluate", path, "--label", "y", "--json", *flags).json["spec"]
        assert list(tomllib.loads(spec)["features"]) == ["x"]


def test_columns_that_rename_another_count_once():
    rows = table(lambda chance, y: chance.choice(FIRMS[y]))
    for n, row in enumerate(rows):
        row |= {"page": f"https://{row['x']}.test", "nearly": row["x"] if n % 50 else "bakery"}
    assert list(Spec.infer(rows, "y").features) == ["x", "desk", "nearly"]


def test_ignore_covers_nested_fields():
    def make(chance, y):
        return {"login": chance.choice("ab"), "home": {"town": chance.choice("cd")}}

    rows = [row | {"username": "ab"[n % 2]} for n, row in enumerate(table(make, "User"))]
    assert list(Spec.infer(rows, "y", ignore=["user"]).features) == ["desk", "username"]
    assert "User.login" in Spec.infer(rows, "y", ignore=["user.home"]).features
    with pytest.raises(InputError, match="no column 'use'"):
        Spec.infer(rows, "y", ignore=["use"])


def sparse(rows):
    """Without the fields that are empty, as JSON often has them."""
    return [{name: value for name, value in row.items() if value != ""} for row in rows]


@pytest.mark.parametrize("form", [list, sparse])
@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (lambda c: "yes", "categorical"),
        (lambda c: c.choice("abc"), "categorical"),
        (lambda c: c.gauss(50, 9), "binned"),
        (lambda c: f"{c.getrandbits(64):x}", "filled"),
        (lambda c: f"2025-03-{c.randint(1, 28):02}", "filled"),
        (lambda c: f"{letters(c, 2)} {letters(c, 2)} {letters(c, 2)}", "filled"),
    ],
    ids=["checkbox", "category", "number", "id", "date", "text"],
)
def test_whether_a_cell_is_filled(value, kind, form):
    rows = table(lambda c, y: value(c) if (y == "food") != (c.random() < 0.04) else "")
    rows = form(row | {"y": str(row["y"] == "food")} for row in rows)
    assert Spec.infer(rows, "y").features["x"].kind == kind
    assert accuracy(rows) > 0.9


@pytest.mark.parametrize("empty", ["", None, "NA", "-"])
def test_debit_and_credit(empty):
    def row(chance, y):
        amount = chance.gauss(900 if y == "travel" else 40, 9)
        sides = (empty, amount) if y == "tools" else (amount, empty)
        return dict(zip(["debit", "credit"], sides, strict=True))

    assert accuracy([row["x"] | {"y": row["y"]} for row in table(row)]) > 0.95


def test_cells_that_are_empty_by_chance_are_not_counted():
    spec = Spec.infer(table(lambda c, y: c.choice(["", c.gauss(len(y), 1)])), "y")
    assert spec.features["x"].kind == "gaussian"


@pytest.mark.parametrize("filled", [{"food"}, {"food", "tools"}])
def test_an_id_that_the_outcome_fills_in_stays_out(evaluate, filled):
    rows = table(lambda c, y: f"R{c.getrandbits(40)}" if y in filled else "", "refund")
    assert "'refund' is left out: whether it is filled gives the label away" in evaluate(rows).err
