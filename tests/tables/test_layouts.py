"""Files whose table is not where or how one would first look for it."""

import json
from datetime import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook
from pyarrow import parquet

from support.rig import as_spec
from tallybayes import InputError
from tallybayes.features.datetime import to_moment
from tallybayes_worker.tables.reader import open_table
from tallybayes_worker.tables.records import ReadOptions, Wanted

TABLE = [["spend", "left", "tier"], *([n + 0.5, "ny"[n % 2], "abc"[n % 3]] for n in range(24))]
DICTIONARY = [["left", "whether they left"], ["spend", "in a month"], ["tier", "the plan"]]


@pytest.fixture
def read(tmp_path):
    def rows(text, wanted=("y",), numeric=None, **options):
        (path := tmp_path / "table").write_text(text)
        wanted = Wanted(wanted, numeric)
        with open_table(str(path), ReadOptions(**options), wanted, lambda _: None) as table:
            return [record.row for record in table]

    return rows


@pytest.fixture
def evaluate_sheets(cli, tmp_path):
    def evaluate(sheets, *flags, hidden=()):
        book = Workbook(write_only=True)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            sheet.sheet_state = dict(hidden).get(title, "visible")
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return cli("evaluate", tmp_path / "book.xlsx", "--label", "left", "--json", *flags)

    return evaluate


@pytest.mark.parametrize(
    "first",
    [
        DICTIONARY,
        [["column", "meaning"], *DICTIONARY, ["tier", "also the price"]],
        [TABLE[0], ["in a month", "whether they left", "the plan"]],
        [["left", "rows"], ["n", 12], ["y", 12]],
        [],
    ],
    ids=["dictionary", "with a header", "across", "summary", "empty"],
)
def test_a_sheet_about_the_table_is_passed_over(evaluate_sheets, first):
    result = evaluate_sheets({"Notes": first, "Customers": TABLE})
    assert result.json["rows"] == 24
    assert "the sheet 'Customers'" in result.err


def test_of_two_tables_the_first_is_read_unless_one_is_named(evaluate_sheets):
    sheets = {"May": TABLE[:11], "June": TABLE}
    assert evaluate_sheets(sheets).json["rows"] == 10
    assert evaluate_sheets(sheets, "--sheet", "june").json["rows"] == 24
    assert "among 'May', 'June'" in evaluate_sheets(sheets, "--sheet", "July").error


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_read_only_if_it_is_named(evaluate_sheets, state):
    sheets, hidden = {"Old": TABLE[:11], "Today": TABLE}, {"Old": state}
    result = evaluate_sheets(sheets, hidden=hidden)
    assert (result.json["rows"], "--sheet names one: 'Old'" in result.err) == (24, True)
    assert evaluate_sheets(sheets, "--sheet", "Old", hidden=hidden).json["rows"] == 10


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#REF!", "#NAME?", "#VALUE!"])
def test_a_formulas_error_is_a_missing_value(evaluate_sheets, read, error):
    report = evaluate_sheets({"Sheet": [*TABLE, [1.5, error, "a"], [error, "y", error], [2, "y"]]})
    blank = evaluate_sheets({"Sheet": [*TABLE, [1.5, None, "a"], [None, "y", None], [2, "y"]]})
    assert report.json == blank.json
    assert read(f"x,y\n{error},#1\n") == [{"x": "", "y": "#1"}]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([0, 2**62], pa.timestamp("us")),
        pa.array([0, -(2**50)], pa.timestamp("ms", "Asia/Tokyo")),
        pa.array([0, 2**30], pa.date32()),
        pa.array([0, 2**62], pa.duration("s")),
        pa.array([[0], [2**62]], pa.list_(pa.timestamp("us"))),
    ],
    ids=lambda column: str(column.type),
)
def test_a_parquet_time_out_of_range_costs_at_most_its_row(tmp_path, column):
    parquet.write_table(pa.table({"at": column, "y": ["a", "b"]}), path := tmp_path / "t.parquet")
    with open_table(str(path), ReadOptions(), Wanted(["y", "at"]), print) as table:
        good, bad = table
        assert (good.error, bad.row, bad.error[:13]) == (None, {}, "at: the value")
        table.wanted = Wanted(["y"])
        assert [*table][1].row == {"at": None, "y": "b"}


def test_a_json_array_takes_the_values_that_json_lines_do(read):
    rows = ['{"y": NaN}', '{"y": 18446744073709551615}', '{"y": 1e400}', '{"y": "\\ud83d"}']
    assert repr(read(f"[{', '.join(rows)}]")) == repr(read("\n".join(rows)))


def test_columns_that_share_a_name(read, cli, tmp_path):
    text = "Tag,Size,Tag,tag,y\na,s,b,c,1\nd,m,,e,2\nd,s,b,c,1\n"
    assert read(text)[0] == {"Tag": "a", "Size": "s", "Tag (2)": "b", "tag (3)": "c", "y": "1"}
    assert [*read("a,A,y\n1,2,3\n", ["y", "a", "A"])[0]] == ["a", "A", "y"]
    (tmp_path / "t.csv").write_text(text)
    report = cli("evaluate", tmp_path / "t.csv", "--label", "y", "--ignore", "Tag", "--json").json
    assert report["spec"].endswith('[features]\nSize = "categorical"\n')


@pytest.mark.parametrize(
    ("first", "below", "is_header"),
    [
        ("X,Team", ["u,a", "v,b"], True),
        ("amount,team", ["1.5,a", "2,b"], True),
        ("v1,v2", [f"text {n},{'ab'[n % 2]}" for n in range(12)], True),
        ("NA,a", ["1.5,a", "2,b"], False),
        ("x,a", ["x,b", "u,b"], False),
        ("7,c", [f"{n}.5,{'ab'[n % 2]}" for n in range(12)], False),
        ("one text,c", ["another,a", "a third,b"], False),
    ],
)
def test_columns_replace_a_header_and_keep_a_first_row(read, first, below, is_header):
    rows = read("\n".join([first, *below]), columns=("x", "y"))
    assert [",".join(row.values()) for row in rows] == [first] * (not is_header) + below


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["-$5.50", "$-6.50", "($1,200.25)", "0", "$7"], ["-5.50", "-6.50", "-1200.25", "0", "7"]),
        (["(1,200.25)", "3,000.50-", "7.25"], ["-1200.25", "-3000.50", "7.25"]),
        (["1.200,25- €", "(3,50 €)", "7,25 €"], ["-1200.25", "-3.50", "7.25"]),
        (["$5.50-", " $ (1,200.50)", " $ -  ", "$7"], ["-5.50", "-1200.50", "0", "7"]),
        (["3-star", "5-star"], None),
        (["R$ 1.200,50", "R$ 3,25"], ["1200.50", "3.25"]),
        (["21.5 °C", "-3 °C", "n/a"], ["21.5", "-3", "n/a"]),
        (["2 kg", "300 g", "5 kg"], None),
        (["$5", "€5"], None),
        (["0.5", "0.25", "40%"], None),
        (["12k", "15k"], None),
    ],
)
def test_a_unit_is_dropped_only_if_it_is_the_same_throughout(read, cells, numbers):
    rows = read("x\ty\n" + "".join(f"{cell}\tA\n" for cell in cells), ["y", "x"], ["x"])
    assert [row["x"] for row in rows] == (numbers or cells)


def test_a_category_keeps_its_unit_in_training_and_in_testing(cli, tmp_path):
    (path := tmp_path / "t.csv").write_text("term,y\n" + "36 months,a\n60 months,b\n" * 10)
    for flags in ([], ["--shuffle"]):
        report = cli("evaluate", path, "--label", "y", "--test", path, "--json", *flags).json
        assert report["accuracy"] == 1


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_longer_than_any_line_may_be(read, indent):
    rows = [{"y": n, "text": 'a "],[{" b' * 900} for n in range(1000)]
    assert read(json.dumps(rows, indent=indent)) == rows


def test_json_objects_of_several_lines_each(read):
    rows = [{"y": n, "inner": {"a": [1, 2]}} for n in range(3)]
    assert read("\n".join(json.dumps(row, indent=2) for row in rows)) == rows


def test_midnight_is_a_date_as_a_category_and_keeps_its_offset_as_a_moment(tmp_path):
    midnight = pd.Timestamp("2026-05-17", tz="Asia/Tokyo")
    row = {"day": midnight, "at": midnight, "sum": Decimal("1.50"), "y": "A"}
    pd.DataFrame([row]).to_parquet(path := tmp_path / "t.parquet")
    wanted = Wanted.of(as_spec({"features": {"day": "categorical", "At": "datetime"}}))
    with open_table(str(path), ReadOptions(), wanted, print) as table:
        (record,) = table
    assert [*record.row.values()] == ["2026-05-17", "2026-05-17T00:00:00+09:00", "1.50", "A"]


@pytest.mark.parametrize(
    ("cell", "read_as"),
    [
        ("03/May/24 8:43 PM", "2024-05-03T20:43:00"),
        ("Fri, 03 May 2024 20:43:00 +0200", "2024-05-03T20:43:00+02:00"),
        ("May 3, 2024 20:43 CST", "2024-05-03T20:43:00"),
        ("Fri May 03 2024 20:43:00 GMT-0500", "2024-05-03T20:43:00-05:00"),
        ("Fri May 03 2024 20:43:00 GMT-0500 (Central Daylight Time)", "2024-05-03T20:43:00-05:00"),
        ("3 May 2024 8:43 PM UTC+5:30", "2024-05-03T20:43:00+05:30"),
        ("3 May 2024 8:43 PM -0500", "2024-05-03T20:43:00-05:00"),
        ("3 May 2024 20:43 GMT +2", "2024-05-03T20:43:00+02:00"),
        ("3 May 2024 20:43 (GMT\u221205:00)", "2024-05-03T20:43:00-05:00"),
        ("Fri May 03 20:43:00 CEST+0200 2024", "2024-05-03T20:43:00+02:00"),
        ("2024-05-03 20:43:00 GMT-0500", "2024-05-03T20:43:00-05:00"),
        ("3 May 2024 20:43 +2500", None),
        ("2024/05/03", "2024-05-03T00:00:00"),
        ("03/05/2024", None),
        ("May 2024", None),
        ("20240503204300", "2024-05-03T20:43:00"),
        ("45415.86", None),
    ],
)
def test_a_date_is_read_unless_that_takes_a_guess(tmp_path, cell, read_as):
    (path := tmp_path / "t.tsv").write_text(f"at\tday\ty\n{cell}\t{cell}\tA\n")
    wanted = Wanted.of(as_spec({"features": {"at": "datetime", "day": "categorical"}}))
    with open_table(str(path), ReadOptions(), wanted, print) as table:
        (record,) = table
    if read_as:
        assert (to_moment(record.row["at"]), record.row["day"]) == (to_moment(read_as), cell)
    elif not record.error:
        with pytest.raises(InputError):
            to_moment(record.row["at"])


def test_json_lines_below_a_comment(read):
    assert read('# an export\n{"y": 1}\n{"y": 2}\n') == [{}, {"y": 1}, {"y": 2}]


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_workbooks_texts_have_a_notation_and_its_numbers_have_none(tmp_path, decimal):
    book = Workbook()
    for row in ["sum", "seats", "rate", "y"], ["1.550,86", "1.301", 1.301, "a"], ["7,5", 8, 2, "b"]:
        book.active.append(row)
    book.save(path := tmp_path / "book.xlsx")
    with open_table(str(path), ReadOptions(decimal=decimal), Wanted(["y"]), print) as table:
        first = next(iter(table)).row
    assert first == {"sum": "1550.86", "seats": "1301", "rate": "1.301", "y": "a"}


@pytest.mark.parametrize("document", [{"data": [{"x": 1, "y": "a"}]}, {"y": {"0": "a", "1": "b"}}])
def test_rows_inside_one_object_are_refused_with_the_cause(cli, tmp_path, document):
    (path := tmp_path / "rows.json").write_text(json.dumps(document))
    assert "must be an array of objects" in cli("evaluate", path, "--label", "y").error


@pytest.mark.parametrize(
    "form",
    ["%d/%b/%Y:%H:%M:%S +0000", "%Y-%m-%d %H:%M:%S UTC", "%Y%m%d%H%M%S", "%Y年%m月%d日 %H:%M"],
)
def test_times_from_logs_and_exports(read, form):
    times = [datetime(2024, 3, day, 9, 18) for day in range(1, 9)]
    rows = read("\n".join(["at,y", *(f"{time.strftime(form)},a" for time in times)]))
    assert [to_moment(row["at"], order="ymd").replace(tzinfo=None) for row in rows] == times
