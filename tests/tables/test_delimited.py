"""The header, and the names of the columns."""

import pytest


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


@pytest.mark.parametrize("delimiter", ";\t|")
def test_commas_in_every_row_do_not_pass_for_the_delimiter_when_no_name_is_wanted(read, delimiter):
    text = "Sales, by day\nsum;y\n1.089,02;a\n427,41;b\n".replace(";", delimiter)
    assert read(text, ()) == [{"sum": "1089.02", "y": "a"}, {"sum": "427.41", "y": "b"}]
