"""Each column becomes what a person would make of it."""

import json
import random
import tomllib
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from tallybayes import InputError, Model, Spec
from tallybayes.inference.infer import infer
from tallybayes.inference.sample import Sample, SampleSize

START = datetime(2025, 3, 1, tzinfo=UTC)


def judge(make, rows=600, rare=0.5, size=SampleSize()):  # noqa: B008
    """The feature and the notes for a column `make(chance, row number, label)`."""
    chance = random.Random(1)
    labels = [chance.random() < rare for _ in range(rows)]
    table = ({"x": make(chance, n, y), "other": n % 2, "y": y} for n, y in enumerate(labels))
    found = infer(Sample(table, "y", size))
    return found.spec.features.get("x"), " ".join(found.notes)


def some_time(chance, hours=range(24), days=range(400)):
    return START + timedelta(chance.choice(days), hours=chance.choice(hours), minutes=7)


def test_a_table_of_many_sorts(cli, tmp_path):
    chance = random.Random(0)
    words = [f"word{n}" for n in range(40)]
    rows = [
        {
            "OrderId": chance.randrange(10**6),
            "row": n,
            "token": f"{chance.getrandbits(64):x}",
            "placed": f"2024-05-{n % 28 + 1:02} 10:{n % 60:02}",
            "shop": "main",
            "blank": None,
            "secret": n % 2,
            "price": "NA" if n % 50 == 0 else round(chance.uniform(1, 99), 2),
            "weight": "null" if n % 40 == 0 else chance.randrange(500),
            "stars": chance.randint(1, 5),
            "zip": f"0{chance.randrange(1000, 1030)}",
            "size": chance.choice(["extra large", "small", "NA"]),
            "version": f"2.{chance.randint(10, 12)}.1",
            "review": " ".join(chance.sample(words, 6)),
            "评论": "".join(chance.sample("免费领取奖品明天上午开会请你准时参加", 12)),
            "tokens": chance.sample(words, 2),
            "tags": chance.sample(words[:5], 2),
            "customer": {"plan": chance.choice("ab")},
            "y": chance.choice("AB"),
        }
        for n in range(200)
    ]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = cli("evaluate", path, "--label", "Y", "--ignore", "Secret", "--json")
    spec = tomllib.loads(result.json["spec"])
    assert spec == {
        "label": "y",
        "missing": ["na", "null"],
        "features": dict.fromkeys(["price", "weight"], "gaussian")
        | dict.fromkeys(["stars", "zip", "size", "version", "customer.plan"], "categorical")
        | {name: {"kind": "text", "model": "weighted"} for name in ["review", "评论"]}
        | {"tokens": {"kind": "text", "model": "multinomial", "alpha": 0.1}}
        | {"tags": {"kind": "text", "model": "bernoulli"}},
    }
    for name in ("OrderId", "row", "token", "placed", "shop", "blank"):
        assert f"'{name}' is left out" in result.err
    for table in (rows, pd.DataFrame(rows)):
        assert Spec.infer(table, "y", ignore=["secret"]) == Spec.of(spec)


@pytest.mark.faults
@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "arrays"])
def test_embeddings_become_a_vector(cli, tmp_path, form):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=150)
    vectors = rng.normal(size=(3, 48))[labels] + rng.normal(size=(150, 48))
    ragged = [[0.5] * (20 + n % 7) for n in range(150)]
    table = pd.DataFrame({"meaning": vectors.tolist(), "ragged": ragged, "y": labels})
    wanted = Spec.of({"label": "y", "features": {"meaning": {"kind": "vector", "dimensions": 48}}})
    if form == "arrays":
        assert Spec.infer(table.assign(meaning=list(vectors.astype("f4"))), "y") == wanted
        return
    writers = {
        "jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        "csv": lambda path: table.to_csv(path, index=False),
        "parquet": table.to_parquet,
    }
    writers[form](path := tmp_path / f"rows.{form}")
    result = cli("evaluate", path, "--label", "y", "--json")
    assert Spec.of(tomllib.loads(result.json["spec"])) == wanted
    assert result.json["accuracy"] > 0.9
    assert "'ragged' is left out: its arrays of numbers differ in length" in result.err


def test_spec_infer_names_what_is_wrong():
    with pytest.raises(InputError, match="did you mean 'team'"):
        Spec.infer({"x": ["a", "b"], "team": [1, 2]}, "teams")
    with pytest.raises(InputError, match="rows need names"):
        Spec.infer([("a", 1)], "y")


def test_a_column_that_varies_only_late_is_kept():
    feature, _ = judge(lambda _, n, y: "ab"[n > 150], 200, size=SampleSize(rows=50, growth=1))
    assert feature.kind == "categorical"


@pytest.mark.parametrize(
    "spelling",
    [
        "%m %d, %Y",
        "%d/%b/%y %H:%M",
        "%A, %d %B %Y",
        "%a %b %d %H:%M:%S %Y",
        "%Y%m%d",
        "%s",
        "%s000",
    ],
)
def test_a_date_is_known_in_any_spelling(spelling):
    feature, notes = judge(lambda chance, *_: some_time(chance).strftime(spelling), 100)
    assert feature is None
    assert "it holds dates" in notes


@pytest.mark.parametrize("write", [datetime.isoformat, datetime.timestamp])
def test_a_time_is_used_for_the_parts_that_tell(write):
    by_hour, notes = judge(lambda c, _, y: write(some_time(c, hours=range(8 if y else 24))))
    assert (by_hour.kind, by_hour.parts) == ("datetime", ("hour",))
    assert "differ by its hour" in notes
    by_day, _ = judge(lambda c, _, y: write(some_time(c, days=range(0, 400, 7 if y else 1))))
    assert by_day.parts == ("weekday",)


def test_a_time_that_only_follows_a_drift_is_left_out():
    assert judge(lambda c, _, y: some_time(c, days=range(5 * y, 5 * y + 5)).isoformat())[0] is None


def test_the_sample_grows_until_a_rare_class_shows_its_hours():
    def make(chance, _, rare):
        return some_time(chance, hours=range(6 if rare else 24)).isoformat()

    assert judge(make, 5000, 0.02, SampleSize(rows=500, growth=1))[0] is None
    assert judge(make, 5000, 0.02, SampleSize(rows=500))[0].kind == "datetime"


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda c, n, y: c.gauss(y, 1), "gaussian"),
        (lambda c, n, y: round(c.gauss(40 + 5 * y, 12)), "gaussian"),
        (lambda c, n, y: round(c.gauss(5e4 + 9e3 * y, 9e3)), "gaussian"),
        (lambda c, n, y: round(c.gauss(4e3 + 500 * y, 500), -2), "gaussian"),
        (lambda c, n, y: c.lognormvariate(y, 1.4), "binned"),
        (lambda c, n, y: c.choice([0, 0, c.randrange(900 + 9000 * y)]), "binned"),
        (lambda c, n, y: c.gauss(c.choice([0, 8]) + 4 * y, 0.7), "binned"),
        (lambda c, n, y: 4000 + 37 * int(c.expovariate(0.1)) ** 2 % 997, "categorical"),
        (lambda c, n, y: 2 * c.randrange(15) + (y ^ (c.random() < 0.2)) + 201, "categorical"),
        (lambda c, n, y: 70_000 + 9 * n + c.randrange(9), None),
        (lambda c, n, y: 3_000_000 - 900 * n - c.randrange(900), None),
        (lambda c, n, y: round(45_000 + c.randrange(400_000) / 1440, 10), None),
        (lambda c, n, y: round(c.gauss(45_000, 900), 2), "gaussian"),
        (lambda c, n, y: n * 733 % 2003, None),
    ],
)
def test_numbers(make, kind):
    feature, notes = judge(make)
    assert (feature and feature.kind, bool(notes)) == (kind, kind != "gaussian")


def test_an_id_with_gaps_is_found_in_a_shuffled_file(cli, tmp_path):
    chance = random.Random(0)
    lines = [f"{81000 + 50 * n + chance.randrange(50)},{n % 2},{n // 50}\n" for n in range(100)]
    (tmp_path / "t.csv").write_text("case,x,y\n" + "".join(lines))
    result = cli("evaluate", tmp_path / "t.csv", "--label", "y", "--shuffle", "--json")
    assert "'case' is left out" in result.err
    assert result.json["accuracy"] < 0.6


@pytest.mark.parametrize("write", [int, "shop{}".format])
def test_thousands_of_codes_get_less_smoothing(write):
    codes = random.Random(0).sample(range(300_000, 320_000), 20_000)

    def make(chance, _, rare):
        return write(codes[-chance.randint(1, 30) if rare else int(20_000 * chance.random() ** 3)])

    feature, notes = judge(make, 6000, rare=0.03)
    assert (feature.kind, feature.alpha < 1) == ("categorical", True)
    assert "alpha" in notes


def test_an_inferred_spec_needs_no_sample():
    chance = random.Random(0)
    rows = [{"x": chance.lognormvariate(3 * (n % 2), 1.4), "y": n % 2} for n in range(300)]
    model = Model(Spec.infer(rows, "y"))
    model.learn_many(rows)
    assert (model.spec.features["x"].kind, model.predict_one({"x": 500})) == ("binned", "1")
