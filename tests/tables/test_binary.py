"""Which sheet of a workbook is read, and what becomes of typed values."""

from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook
from pyarrow import parquet

from support.rig import as_spec
from tallybayes_worker.tables.reader import open_table
from tallybayes_worker.tables.records import ReadOptions, Wanted

TABLE = [["spend", "left", "tier"], *([n + 0.5, "ny"[n % 2], "abc"[n % 3]] for n in range(24))]
DICTIONARY = [["left", "whether they left"], ["spend", "in a month"], ["tier", "the plan"]]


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


def test_midnight_is_a_date_as_a_category_and_keeps_its_offset_as_a_moment(tmp_path):
    midnight = pd.Timestamp("2026-05-17", tz="Asia/Tokyo")
    row = {"day": midnight, "at": midnight, "sum": Decimal("1.50"), "y": "A"}
    pd.DataFrame([row]).to_parquet(path := tmp_path / "t.parquet")
    wanted = Wanted.of(as_spec({"features": {"day": "categorical", "At": "datetime"}}))
    with open_table(str(path), ReadOptions(), wanted, print) as table:
        (record,) = table
    assert [*record.row.values()] == ["2026-05-17", "2026-05-17T00:00:00+09:00", "1.50", "A"]


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_workbooks_texts_have_a_notation_and_its_numbers_have_none(tmp_path, decimal):
    book = Workbook()
    for row in ["sum", "seats", "rate", "y"], ["1.550,86", "1.301", 1.301, "a"], ["7,5", 8, 2, "b"]:
        book.active.append(row)
    book.save(path := tmp_path / "book.xlsx")
    with open_table(str(path), ReadOptions(decimal=decimal), Wanted(["y"]), print) as table:
        first = next(iter(table)).row
    assert first == {"sum": "1550.86", "seats": "1301", "rate": "1.301", "y": "a"}
