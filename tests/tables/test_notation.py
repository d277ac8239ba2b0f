"""Numbers and dates as people write them."""

from datetime import datetime

import pytest

from support.rig import as_spec
from tallybayes import InputError
from tallybayes.features.datetime import to_moment
from tallybayes_worker.tables.reader import open_table
from tallybayes_worker.tables.records import ReadOptions, Wanted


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


@pytest.mark.parametrize(
    "form",
    ["%d/%b/%Y:%H:%M:%S +0000", "%Y-%m-%d %H:%M:%S UTC", "%Y%m%d%H%M%S", "%Y年%m月%d日 %H:%M"],
)
def test_times_from_logs_and_exports(read, form):
    times = [datetime(2024, 3, day, 9, 18) for day in range(1, 9)]
    rows = read("\n".join(["at,y", *(f"{time.strftime(form)},a" for time in times)]))
    assert [to_moment(row["at"], order="ymd").replace(tzinfo=None) for row in rows] == times
