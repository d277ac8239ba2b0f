"""Text with `embed`: with a tiny encoder, and under the `embed` marker with the real one."""

import shutil
import sys

import pytest

from support.encoder import write_encoder
from support.rig import as_spec, assert_same_counters, clean_run, until
from tallybayes import Model, SetupError, SpecError
from tallybayes.encoders import DEFAULT_ENCODER, ENCODERS, Encoders
from tallybayes.store import catalog
from tallybayes_worker.handlers.trainer import Trainer

ROWS = [("refund invoice", "billing"), ("crash error", "support")]


def spec_of(encoder, digest=None, **settings):
    text = {"kind": "text", "model": "weighted", "embed": encoder, "embed_sha256": digest}
    return as_spec({"features": {"text": text}, **settings})


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    folder = write_encoder(tmp_path / "encoder")
    monkeypatch.setenv("TALLYBAYES_ENCODERS", f"another, {folder}")
    return folder


@pytest.mark.parametrize("adaptive", [False, True])
def test_it_knows_a_word_that_it_was_never_taught(tmp_path, adaptive):
    model = Model(spec_of(write_encoder(tmp_path / "own"), adaptive=adaptive, max_novelty=0.3))
    model.learn_many(ROWS * 2)
    model.learn_one(["refund"], "billing")
    model.save(tmp_path / "model.json")
    for each in (model, Model.load(tmp_path / "model.json")):
        assert each.predict_many([["charge"], ["freeze"]]) == ["billing", "support"]
        assert [each.predict([t]).status for t in ("charge", "pizza")] == ["ok", "inconclusive"]
        assert each.predict_proba_one(["charge"]) == pytest.approx(
            each.predict(["charge"]).probabilities
        )
    assert list(model.predict(["refund"], explain=True).explanation["tokens"]["text"]) == ["refund"]


def test_a_late_label_and_a_forget_need_no_encoder(rig, encoder, monkeypatch):
    rig = rig(spec_of(encoder, id_field="id"))
    rig.learn(ROWS)
    before, expected = rig.stored, clean_run(rig.spec, [*ROWS, ("a charge", "billing")])
    assert rig.ask({"text": "a charge", "id": 1})["label"] == "billing"
    monkeypatch.setenv("TALLYBAYES_ENCODERS", "none")
    rig.learn({"id": 1, "y": "support"}, {"id": 1, "y": "billing"})
    assert_same_counters(rig.stored, expected)
    rig.client.forget("1")
    rig.drain()
    assert_same_counters(rig.stored, before)


def test_the_stored_spec_pins_the_weights(real_rig, encoder, tmp_path):
    rig = real_rig(spec_of(encoder))
    digest = rig.spec.features["text"].embed_sha256
    assert catalog.create(rig.store, spec_of(encoder)) == (spec_of(encoder, digest), False)
    with pytest.raises(SpecError, match="recount"):
        catalog.update(rig.store, spec_of(encoder, "0" * 64))
    assert ENCODERS.find(encoder, digest) is ENCODERS.find(encoder, None)
    shutil.rmtree(encoder)
    write_encoder(tmp_path / "encoder", seed=1)
    with pytest.raises(SetupError, match="has other weights"):
        Encoders().find(encoder, digest)


def test_an_encoder_that_is_not_listed_pauses_its_model_alone(real_rig, encoder, monkeypatch):
    rig, other = real_rig(spec_of(encoder)), real_rig({"features": {"text": "text"}})
    trainer = rig.worker(Trainer, models=[rig.model, other.model])
    monkeypatch.delenv("TALLYBAYES_ENCODERS")
    for each in (rig, other):
        each.send(*ROWS)
    with rig.running(trainer):
        until(lambda: rig.status["paused"] and other.status["events"] == 2)
        assert "is not in TALLYBAYES_ENCODERS" in rig.status["paused"]["trainer"]
        assert (rig.status["events"], rig.letters) == (0, [])
        monkeypatch.setenv("TALLYBAYES_ENCODERS", encoder)
        until(lambda: rig.status["events"] == 2)


def test_an_encoder_that_cannot_be_loaded_is_one_clear_message(encoder, tmp_path, monkeypatch):
    with pytest.raises(SetupError, match=r"cannot be loaded: there is no such folder$"):
        Model(spec_of(str(tmp_path / "absent")))
    (tmp_path / "encoder/onnx/model.onnx").write_text("not a model")
    with pytest.raises(SetupError, match=r"^the encoder .* cannot be loaded: .*\Z"):
        Model(spec_of(encoder))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SetupError, match="needs the embed extra"):
        Model(spec_of(encoder))


def test_the_flag_embeds_an_inferred_text(cli, real_rig, tmp_path):
    folder, path = write_encoder(tmp_path / "own"), tmp_path / "rows.csv"
    lines = (f"{text} {n} of {n % 7},{label}" for n, (text, label) in enumerate(ROWS * 30))
    path.write_text("\n".join(["text,y", *lines]))
    result = cli("evaluate", path, "--label", "y", "--embed", folder, "--json")
    assert f'model = "weighted", embed = "{folder}"' in result.json["spec"]
    assert result.json["accuracy"] > 0.9
    rig = real_rig()
    command = "create", rig.model, "--from", path, "--label", "y", "--embed", folder
    assert "embed_sha256" in cli(*command, "--redis", rig.url).out
    assert "exists, with this spec" in cli(*command, "--redis", rig.url).err


def test_embed_needs_the_weighted_model():
    with pytest.raises(SpecError, match=r'features.x: embed needs model = "weighted"'):
        as_spec(
            {"features": {"x": {"kind": "text", "model": "multinomial", "embed": DEFAULT_ENCODER}}}
        )


@pytest.mark.embed
def test_the_real_encoder_routes_by_meaning(real_rig):
    rig = real_rig(spec_of(DEFAULT_ENCODER, id_field="id", max_novelty=0.85))
    rig.learn(
        ["I was charged twice for my subscription", "billing"],
        ["Please send me a refund", "billing"],
        ["The app crashes when I open it", "support"],
        ["I get an error message at login", "support"],
    )
    asked = ["Give back those dollars", "Software keeps freezing", "Sourdough bread recipe"]
    money, bug, other = rig.ask([{"text": text, "id": text} for text in asked])
    assert [(a["status"], a["label"]) for a in (money, bug)] == [
        ("ok", "billing"),
        ("ok", "support"),
    ]
    assert other["status"] == "inconclusive"
    before = rig.stored
    rig.learn({"id": asked[0], "y": "billing"}, {"id": "long", "text": "é " * 50_000, "y": "x"})
    assert rig.status["events"] == 6
    for id in (asked[0], "long"):
        rig.client.forget(id)
    rig.drain()
    assert_same_counters(rig.stored, before)
