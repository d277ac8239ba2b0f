"""`review`, and publishing its file."""

import csv
import json

import pytest

from support.data import COLOR

ROWS = [
    {"id": "007", "color": "=1+1"},
    {"id": "-a,b\n", "color": "red\x1b[2J"},
    {"id": "1e5", "color": "blue"},
]


@pytest.fixture
def rig(real_rig):
    rig = real_rig({**COLOR, "id_field": "id"})
    rig.ask(ROWS)
    return rig


def test_it_lists_the_oldest_rows(cli, rig):
    listed = cli("review", rig.model, "--redis", rig.url)
    assert listed.out.startswith('007: no answer (untrained)\n    {"color": "=1+1"}\n')
    assert ("\x1b" in listed.out, listed.err) == (False, "rows that wait for a label: 3\n")
    report = cli("review", rig.model, "--redis", rig.url, "--json", "--limit", 1).json
    assert (report["waiting"], [row["id"] for row in report["rows"]]) == (3, ["007"])
    assert "3 rows wait for a label" in cli("status", rig.model, "--redis", rig.url).out


@pytest.mark.parametrize("name", ["queue.csv", "queue.jsonl"])
def test_publish_reads_back_a_file_that_is_partly_labelled(cli, rig, tmp_path, name):
    file, is_csv = tmp_path / name, name.endswith("csv")
    assert cli("review", rig.model, "--redis", rig.url, "-o", file, "--json").json["written"] == 3
    with file.open(newline="") as lines:
        rows = list(csv.DictReader(lines) if is_csv else map(json.loads, lines))
    assert rows[0]["color"] == "'" * is_csv + "=1+1"
    rows[0] |= {"y": "A", "id": "7"}  # as a spreadsheet would save it
    rows[1] |= {"y": "B"}
    with file.open("w", newline="") as out:
        if is_csv:
            csv.writer(out).writerows([rows[0].keys(), *map(dict.values, rows)])
        else:
            out.writelines(f"{json.dumps(row)}\n" for row in rows)
    assert "exists" in cli("review", rig.model, "--redis", rig.url, "-o", file).error

    with rig.running():
        assert cli("publish", rig.model, file, "--redis", rig.url, "--wait").code == 0
    rig.assert_holds([ROWS[0] | {"y": "A"}, ROWS[1] | {"y": "B"}])
    assert (rig.queue, rig.letters, rig.status["unknown_fields"]) == (["1e5"], [], [])


def test_the_file_has_every_page(cli, rig, tmp_path):
    rig.ask([{"id": n, "color": "red"} for n in range(2100)])
    cli("review", rig.model, "--redis", rig.url, "-o", file := tmp_path / "queue.jsonl")
    ids = [json.loads(line)["id"] for line in file.read_text().splitlines()]
    assert ids[3:] == list(map(str, range(2100)))
