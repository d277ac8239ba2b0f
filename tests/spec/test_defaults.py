"""A default may change, and a stored model keeps the one that it was made with."""

import json
import tomllib
from typing import Annotated

import pytest

from support.data import COLOR
from support.rig import as_spec
from tallybayes import SetupError, Spec, SpecError
from tallybayes.spec import FORMAT, Formerly, Live, changes, check_format
from tallybayes.store import catalog
from tallybayes.store.database import read_meta

FILE = """label = "y"
id_field = "id"
history = "1h"

[features]
note = "text"
tags = { kind = "text", model = "bernoulli" }
"""
GIVEN = Spec.of(tomllib.loads(FILE))
# What earlier releases stored for that file, less the defaults that have stayed as they were.
STORED = tomllib.loads(FILE) | {
    "remember": "24h",
    "features": {
        "note": {"kind": "text", "model": "multinomial"},
        "tags": {"kind": "text", "model": "bernoulli"},
    },
}


class Later(Spec):
    novel: Annotated[Live[int], Formerly(0)] = 1


def chosen(spec):
    note, tags = spec.features.values()
    return spec.remember, note.model, tags.normalize


@pytest.fixture
def old(real_rig, tmp_path, monkeypatch):
    rig = real_rig(GIVEN)
    rig.call("HSET", "meta", "spec", json.dumps(STORED))
    rig.learn([{"id": n, "note": f"word{n % 2}", "y": "AB"[n % 2]} for n in range(6)])
    monkeypatch.setenv("TALLYBAYES_REDIS_URL", rig.url)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.toml").write_text(FILE)
    return rig


def test_a_new_model_has_todays_defaults_and_stores_them_all(real_rig):
    rig = real_rig(GIVEN)
    stored = json.loads(rig.call("HGET", "meta", "spec"))
    assert stored.keys() == Spec.model_fields.keys()
    assert stored["features"]["note"].keys() == type(GIVEN.features["note"]).model_fields.keys()
    assert chosen(read_meta(rig.store).spec) == ("30d", "weighted", True)
    assert rig.status["newer_defaults"] == {}


def test_what_a_stored_spec_lacks_has_its_former_default():
    assert chosen(Spec.from_stored(tomllib.loads(FILE))) == ("24h", "multinomial", False)
    stored, given = Later.from_stored(GIVEN.stored()), Later.of(tomllib.loads(FILE))
    assert (stored.novel, given.novel) == (0, 1)
    assert changes.inherit(given, stored) == stored
    assert changes.inherit(given.but(novel=1), stored).novel == 1


def test_a_copy_or_a_file_gives_just_what_was_given():
    assert GIVEN.but(alpha=2).but(alpha=1).to_toml() == FILE
    told = GIVEN.but(remember="30d", features={"note": {"kind": "text", "model": "weighted"}})
    again = Spec.of(tomllib.loads(told.but(alpha=2).to_toml()))
    kept = changes.inherit(again, Spec.from_stored(STORED))
    assert (kept.remember, kept.features["note"].model) == ("30d", "weighted")


@pytest.mark.parametrize("command", [["create"], ["update"], ["rebuild", "--yes"], ["compare"]])
def test_the_old_file_changes_nothing(old, cli, command):
    result = cli(command[0], old.model, "--spec", "spec.toml", "--json", *command[1:])
    assert result.code == 0
    assert not result.json.get("changes")
    assert read_meta(old.store).spec == Spec.from_stored(STORED)
    if command == ["compare"]:
        assert result.json["challenger"]["spec"] == result.json["live"]["spec"]


def test_an_update_keeps_former_defaults_but_not_for_a_new_feature(old):
    catalog.update(old.store, GIVEN.but(alpha=2, features=GIVEN.features | {"more": "text"}))
    spec = read_meta(old.store).spec
    assert [feature.model for feature in spec.features.values()][::2] == ["multinomial", "weighted"]
    assert (spec.alpha, spec.remember) == (2, "24h")


def test_a_kept_default_that_does_not_suit_the_new_spec_is_named(old):
    with pytest.raises(SpecError, match=r"remember \(24h\) longer; what the spec leaves out"):
        catalog.update(old.store, GIVEN.but(default_label="A", default_after="3d"))


def test_status_says_how_to_get_the_new_defaults(old, cli, tmp_path):
    newer = {"remember": "30d", "features.note.model": "weighted", "features.tags.normalize": True}
    newer["weights"] = "learned"
    assert newer.items() <= old.status["newer_defaults"].items()
    advice = " ".join(cli("status", old.model).out.split())
    assert '"30d" and run `tallybayes update`; set features.note.model = "weighted"' in advice
    assert advice.endswith("run `tallybayes rebuild`")
    (tmp_path / "spec.toml").write_text(Spec.of(GIVEN.stored()).to_toml())
    assert cli("rebuild", old.model, "--spec", "spec.toml", "--yes").code == 0
    assert chosen(read_meta(old.store).spec) == chosen(GIVEN)
    assert "upgrade" not in cli("status", old.model).out


def test_a_sender_may_ignore_what_it_does_not_know():
    stored = as_spec(COLOR).stored() | {"novel": 1}
    stored["features"]["color"]["shade"] = "dark"
    assert Spec.of_known(stored) == as_spec(COLOR)
    with pytest.raises(SpecError, match="novel: a newer tallybayes stored this setting; upgrade"):
        Spec.from_stored(stored)


@pytest.mark.parametrize("version", [0, FORMAT + 1, "1", None])
def test_an_unknown_format_is_refused(version):
    with pytest.raises(SetupError, match=f"reads versions 1 to {FORMAT}"):
        check_format(version, "the model")
