"""A file as people save it gives the clean file's result, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import tracemalloc

import pandas as pd
import pytest

from support.processes import COMMAND
from tallybayes_worker.tables.reader import chunks, open_table
from tallybayes_worker.tables.records import ReadOptions, Wanted

HEADER = ["note", "price", "town", "kind"]
ROWS = [
    [
        f'café, "no {n % 7}"; see {n}\nbelow',
        f"{n * 123.25 + 900:.2f}",
        "AB"[n % 2],
        "XYZ"[n * n % 3],
    ]
    for n in range(30)
]


def saved(rows=(HEADER, *ROWS), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def with_prices(write):
    return [HEADER, *([note, write(float(price)), *rest] for note, price, *rest in ROWS)]


def with_pandas(method, **options):
    out = io.BytesIO()
    getattr(pd.DataFrame(ROWS, columns=HEADER).astype({"price": float}), method)(out, **options)
    return out.getvalue()


GERMAN = str.maketrans(".,", ",.")
VARIANTS = {
    "semicolons": saved(with_prices(lambda x: str(x).translate(GERMAN)), delimiter=";"),
    "german groups": saved(with_prices(lambda x: f"{x:,.2f}".translate(GERMAN)), delimiter=";"),
    "thousands": saved(with_prices(lambda x: f"{x:,.2f}")),
    "tabs": saved(delimiter="\t"),
    "bom and crlf": "\ufeff" + saved(lineterminator="\r\n", quoting=csv.QUOTE_ALL),
    "spaces": saved([f" {cell} " for cell in row] for row in [HEADER, *ROWS]),
    "empty rows": saved([[], HEADER, *ROWS[:9], [], [""] * 4, *ROWS[9:], []]),
    "title": saved([["Export of 3 May; by kind"], ["Sales", "", "", ""], [], HEADER, *ROWS]),
    "nameless columns": saved(["", *row, "", ""] for row in [HEADER, *ROWS]),
    "joined files": saved([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "gzip": gzip.compress(saved().encode()),
    "json lines": with_pandas("to_json", orient="records", lines=True),
    "json array": with_pandas("to_json", orient="records"),
    "indented json array": with_pandas("to_json", orient="records", indent=2),
    "dollars": saved(with_prices(lambda x: f"${x:,.2f}")),
    "euros": saved(with_prices(lambda x: f"{x:,.2f}\xa0€".translate(GERMAN)), delimiter=";"),
    "percent": saved(with_prices(lambda x: f"{x}%")),
    "a unit": saved(with_prices(lambda x: f"{x} km/h")),
    "a rule under the header": saved([HEADER, ["---"] * 4, *ROWS], delimiter="|"),
    "parquet": with_pandas("to_parquet"),
    "xlsx": with_pandas("to_excel", index=False, startrow=2),
}


@pytest.fixture
def evaluate(cli, tmp_path):
    def run(content, *flags):
        path = tmp_path / "data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return cli("evaluate", path, "--json", "--label", "kind", *flags)

    return run


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_clean_result(evaluate, variant):
    clean = evaluate(saved()).json
    assert (clean["rows"], clean["rejected"]) == (30, 0)
    assert 'price = "gaussian"' in clean["spec"]
    assert evaluate(VARIANTS[variant]).json == clean


def test_other_letter_case(evaluate):
    assert evaluate(saved().upper()).json["log_loss"] == evaluate(saved()).json["log_loss"]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (saved().encode("cp1252"), ["--encoding", "cp1252"]),
        (saved(delimiter="\t").encode("utf-16"), ["--encoding", "utf-16"]),
        (saved(ROWS), ["--columns", ",".join(HEADER)]),
        (saved([["A title"], *ROWS]), ["--columns", ",".join(HEADER)]),
        (saved(delimiter="^"), ["--delimiter", "^"]),
    ],
    ids=["cp1252", "utf-16", "no header", "a title and no header", "odd delimiter"],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(evaluate, content, flags):
    assert flags[0] in evaluate(content).error
    assert evaluate(content, *flags).json == evaluate(saved()).json


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_whose_rows_would_pass_for_utf_8(evaluate, encoding):
    content = ("x,kind\n" + "u,A\nv,B\n" * 100).encode(encoding)
    assert "--encoding" in evaluate(content).error
    assert evaluate(content, "--encoding", encoding).json["rows"] == 200


def test_a_number_that_may_be_read_in_two_ways(evaluate):
    content = saved(with_prices(lambda x: f"{round(x) + 1000:,}"), delimiter="\t")
    assert "line 2: price: '1,900'" in evaluate(content).error
    plain = saved(with_prices(lambda x: round(x) + 1000))
    assert evaluate(content, "--decimal", ".").json == evaluate(plain).json


def test_bad_rows_are_counted_and_shown_with_their_lines(evaluate):
    lines = ["x,kind", *(f"{n}.5,{'AB'[n % 2]}" for n in range(200))]
    lines[3:3] = ['"7,A', "oops,A", "1,2,3", "1.5,", "\udcff,A"]
    result = evaluate("\n".join(lines).encode(errors="surrogateescape"))
    assert (result.json["rows"], result.json["rejected"]) == (200, 5)
    for line, cause in enumerate(["a quote", "x: 'oops'", "it has 3", "kind: the", "it holds"], 4):
        assert f"line {line}: {cause}" in result.err


def test_a_row_of_totals_is_not_learned(evaluate):
    result = evaluate(saved([HEADER, *ROWS, ["Total", "80613.75", "", "30"]]))
    assert result.json == evaluate(saved()).json | {"rejected": 1}
    assert "row of totals" in result.err


def test_tsv_with_no_quoting(evaluate):
    lines = ["kind\tnote", 'A\t"so he said', "B\tand then", 'A\tthe end"', 'B\t"a" or "b"']
    assert evaluate("\n".join(lines)).json["rows"] == 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no rows"),
        ("note,kind\n", "no rows"),
        ("note,Kinds\na,b\n", "did you mean 'Kinds'"),
        ("a,kind,kind\n1,2,3\n", "two columns are named 'kind'"),
        ('[{"a": 1, "kind": 1}, {"a": 2, "kind": 2}', "cut short"),
        ('[{"a": 1, "kind": 1},\n {"a": 2 "kind": 2}]', "line 2 is not valid JSON"),
        ("% made by Weka\n@RELATION r\n@attribute kind {a,b}\n@data\na\n", "ARFF"),
        ("__label__a one, two\n__label__b three\n", "fastText"),
        ("+1 1:0.5 7:1\n-1 2:0.25\n", "LIBSVM"),
        ("<?xml version='1.0'?>\n<rows/>", "XML"),
        (b"SQLite format 3\0" + bytes(99), "SQLite"),
        (bz2.compress(saved().encode()), "bzip2"),
        (lzma.compress(saved().encode()), "xz"),
        (with_pandas("to_feather"), "Feather"),
        (with_pandas("to_csv", compression="zip"), "zip archive"),
        (gzip.compress(VARIANTS["parquet"]), "holds Parquet"),
        (gzip.compress(saved().encode())[:-30], "cut short"),
        (b"PK\x03\x04 and no more", "no whole xlsx"),
        (b"PAR1 and no more", "no whole Parquet"),
        ("x" * 9_000_000, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_file_that_cannot_be_read(evaluate, content, cause):
    assert cause in evaluate(content).error


@pytest.mark.parametrize("variant", ["gzip", "xlsx"])
def test_standard_input(evaluate, variant):
    command = [*COMMAND, "evaluate", "-", "--label", "kind", "--json"]
    output = subprocess.check_output(command, input=VARIANTS[variant])
    assert json.loads(output) == evaluate(saved()).json


@pytest.mark.faults
def test_memory_stays_flat(tmp_path):
    def peak(rows):
        path = tmp_path / "long.csv"
        path.write_text("note,kind\n" + f"{'word ' * 200},A\n" * rows)
        tracemalloc.start()
        with open_table(str(path), ReadOptions(), Wanted(["kind"]), print) as table:
            assert sum(map(len, chunks(table))) == rows
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(20_000) < 1.2 * peak(3000)


def test_a_json_array_takes_the_values_that_json_lines_do(read):
    rows = ['{"y": NaN}', '{"y": 18446744073709551615}', '{"y": 1e400}', '{"y": "\\ud83d"}']
    assert repr(read(f"[{', '.join(rows)}]")) == repr(read("\n".join(rows)))


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_longer_than_any_line_may_be(read, indent):
    rows = [{"y": n, "text": 'a "],[{" b' * 900} for n in range(1000)]
    assert read(json.dumps(rows, indent=indent)) == rows


def test_json_objects_of_several_lines_each(read):
    rows = [{"y": n, "inner": {"a": [1, 2]}} for n in range(3)]
    assert read("\n".join(json.dumps(row, indent=2) for row in rows)) == rows


def test_json_lines_below_a_comment(read):
    assert read('# an export\n{"y": 1}\n{"y": 2}\n') == [{}, {"y": 1}, {"y": 2}]


@pytest.mark.parametrize("document", [{"data": [{"x": 1, "y": "a"}]}, {"y": {"0": "a", "1": "b"}}])
def test_rows_inside_one_object_are_refused_with_the_cause(cli, tmp_path, document):
    (path := tmp_path / "rows.json").write_text(json.dumps(document))
    assert "must be an array of objects" in cli("evaluate", path, "--label", "y").error
