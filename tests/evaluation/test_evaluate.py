"""`evaluate`."""

import json
import tomllib
from itertools import pairwise

import pytest
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from support.data import MIXED, TAGS, mixed_rows, tagged_texts
from tallybayes import Model, Spec


@pytest.fixture
def write(tmp_path):
    def jsonl(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return jsonl


@pytest.fixture
def spec_file(tmp_path):
    (tmp_path / "mixed.toml").write_text(MIXED.to_toml())
    return tmp_path / "mixed.toml"


@pytest.mark.parametrize("delay", [0, 1, 25, 500])
def test_test_then_train_with_labels_that_come_late(cli, write, spec_file, delay):
    padding = {"unused": "x" * 20_000}  # so that the file is read in several chunks
    rows, model, answers = [row | padding for row in mixed_rows(150)], Model(MIXED), []
    for at, row in enumerate(rows):
        answers.append((row["y"], model.predict_one(row)))
        if at >= delay:
            model.learn_one(rows[at - delay], rows[at - delay]["y"])
    report = cli("evaluate", write(rows), "--spec", spec_file, "--delay", delay, "--json").json
    assert (report["rows"], report["correct"]) == (150, sum(a == b for a, b in answers))
    assert report["confusion"]["C1"].get("C0", 0) == answers.count(("C1", "C0"))
    assert report["classes"]["C1"]["recall"] == answers.count(("C1", "C1")) / sum(
        a == "C1" for a, _ in answers
    )
    assert report["repeat_accuracy"] == sum(a[0] == b[0] for a, b in pairwise(answers)) / 150


def test_holdout_and_test_file_agree_and_learn_no_test_row(cli, write, spec_file):
    rows, model = mixed_rows(100), Model(MIXED)
    model.learn_many(rows[:80])
    right = [answer == row["y"] for answer, row in zip(model.predict_many(rows), rows, strict=True)]
    held = cli("evaluate", write(rows), "--spec", spec_file, "--holdout", 0.2, "--json").json
    assert (held["rows"], held["accuracy"]) == (20, sum(right[80:]) / 20)
    assert held["train_accuracy"] == sum(right[:80]) / 80
    files = write(rows[:80]), "--test", write(rows[80:], "test.jsonl")
    assert cli("evaluate", *files, "--spec", spec_file, "--json").json == held


@pytest.mark.parametrize(("flags", "fitted_on"), [([], 1000), (["--holdout", 0.5], 600)])
def test_bins_are_fitted_on_the_first_training_rows_only(cli, write, tmp_path, flags, fitted_on):
    (spec := tmp_path / "s.toml").write_text(
        'label = "y"\n[features]\nx = {kind = "binned", bins = 2}'
    )
    rows = write({"x": n, "y": n % 2} for n in range(1200))
    report = cli("evaluate", rows, "--spec", spec, "--json", *flags).json
    assert Spec.of(tomllib.loads(report["spec"])).features["x"].edges == ((fitted_on - 1) / 2,)


def test_a_sorted_file_gets_a_warning_and_a_shuffle_is_seeded(cli, write, spec_file):
    command = "evaluate", write(sorted(mixed_rows(90), key=lambda r: r["y"])), "--spec", spec_file
    assert "sorted by class" in cli(*command).err
    one, again, other = (cli(*command, "--json", "--shuffle", "--seed", n) for n in (1, 1, 2))
    assert one.err == ""
    assert one.json == again.json != other.json


@pytest.mark.parametrize("delay", [0, 40])
def test_adaptive_bins_the_numbers(cli, write, delay):
    rows = write(mixed_rows(300))
    report = cli("evaluate", rows, "--label", "y", "--adaptive", "--delay", delay, "--json").json
    assert tomllib.loads(report["spec"])["features"]["gaussian"]["kind"] == "binned"
    assert report["accuracy"] > report["baseline_accuracy"] + 0.1


def test_the_report_for_people_and_the_plot(cli, write, tmp_path):
    rows = [{**row, "y": f"[bold]\x1b[31m{row['y']}:smile:"} for row in mixed_rows(100)]
    out = cli("evaluate", write(rows), "--label", "y", "--plot", tmp_path / "p.png").out
    assert "[bold]\\x1b[31mC0:smile:" in out
    assert "\x1b" not in out
    assert all(part in out for part in ("majority", "precision", "confusion", "over time"))
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("flags", [[], ["--delay", 3], ["--holdout", 0.5]])
def test_classes_with_one_checksum_stay_apart(cli, write, flags):
    rows = write({"x": "ab"[n % 2], "y": ["plumless", "buckeroo"][n % 2]} for n in range(40))
    confusion = cli("evaluate", rows, "--label", "y", "--json", *flags).json["confusion"]
    assert confusion["buckeroo"]["buckeroo"] >= 10 <= confusion["plumless"]["plumless"]
    assert sum(confusion["buckeroo"].values()) <= 20


def test_a_live_model_is_scored_and_left_as_it_is(cli, write, spec_file, real_rig):
    rig, rows = real_rig(MIXED), mixed_rows(100)
    command = "evaluate", write(rows[80:], "test.jsonl"), "--model", rig.model, "--redis", rig.url
    assert "learned nothing" in cli(*command).error
    rig.learn(rows[:80])
    held = cli("evaluate", write(rows), "--spec", spec_file, "--holdout", 0.2, "--json").json
    live = cli(*command, "--json").json
    assert live["confusion"] == held["confusion"]
    assert Spec.of(tomllib.loads(live["spec"])) == Spec.of(tomllib.loads(held["spec"]))
    assert live["log_loss"] == pytest.approx(held["log_loss"])
    assert "tested" in cli(*command).out
    assert "--model" in cli(*command, "--holdout", 0.2).error
    rig.assert_holds(rows[:80])


@pytest.mark.parametrize("delay", [0, 7])
def test_tags_are_seen_and_scored_by_f1(cli, write, delay):
    rows, model, answers = tagged_texts(90, 4), Model(TAGS), []
    for at, row in enumerate(rows):
        answers.append(model.predict_one(row) or set())
        if at >= delay:
            model.learn_one(rows[at - delay], rows[at - delay]["y"])
    tags = MultiLabelBinarizer().fit(truths := [row["y"] for row in rows])
    report = cli("evaluate", write(rows), "--label", "y", "--delay", delay, "--json").json
    for mean in "micro", "macro":
        expected = f1_score(tags.transform(truths), tags.transform(answers), average=mean)
        assert report[f"{mean}_f1"] == pytest.approx(expected)
    assert report["classes"]["t0"]["rows"] == sum("t0" in each for each in truths)


def test_joined_tags_need_the_flag_which_is_suggested(cli, write):
    rows = tagged_texts(200, 4)
    path = write([row | {"y": ";".join(row["y"]) or "[]"} for row in rows], "joined.jsonl")
    assert "pass --multilabel" in cli("evaluate", path, "--label", "y").err
    joined = cli("evaluate", path, "--label", "y", "--multilabel", "--json").json
    assert (
        joined["classes"] == cli("evaluate", write(rows), "--label", "y", "--json").json["classes"]
    )
