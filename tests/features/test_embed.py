"""Text with `embed`: with a tiny encoder, and under the `embed` marker with the real one."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support.encoder import DIMENSIONS, write_encoder
from support.rig import as_spec, assert_same_counters, clean_run, until
from tallybayes import Model, SetupError, SpecError, encoders
from tallybayes.encoders import DEFAULT_ENCODER, ENCODERS, Encoders
from tallybayes.store import catalog
from tallybayes.store.streams import Backlog
from tallybayes_worker.handlers.predictor import Predictor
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
    text = rig.spec.features["text"]
    for given in spec_of(encoder), spec_of(encoder, text.embed_sha256):
        assert catalog.create(rig.store, given) == (rig.spec, False)
    with pytest.raises(SpecError, match="recount"):
        catalog.update(rig.store, spec_of(encoder, "0" * 64))
    shutil.rmtree(encoder)
    assert len(ENCODERS.embed(text, "refund")) == DIMENSIONS  # it was loaded once, for all
    write_encoder(tmp_path / "encoder", seed=1)
    with pytest.raises(SetupError, match="has other weights"):
        Encoders().embed(text, "refund")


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


@pytest.mark.parametrize("role", [Trainer, Predictor])
def test_an_encoder_that_is_slow_to_come_holds_up_only_its_model(
    real_rig, encoder, monkeypatch, role
):
    rig, other = real_rig(spec_of(encoder)), real_rig({"features": {"text": "text"}})
    came, load = threading.Event(), encoders.Encoder
    monkeypatch.setattr(ENCODERS, "_loadings", {})
    monkeypatch.setattr(encoders, "Encoder", lambda *named: came.wait(30) and load(*named))
    worker = rig.worker(role, models=[rig.model, other.model])

    def is_done(each):
        worker.step()
        return not Backlog.read(each.store, role.stream).oldest

    for each in (rig, other):
        each.add(role.stream, text="refund", y="billing")
    until(lambda: is_done(other))
    assert (is_done(rig), rig.status["paused"]) == (False, {})
    came.set()
    until(lambda: is_done(rig))
    assert rig.status["events"] + rig.call("XLEN", "predictions") == 1
    assert rig.letters == []


def declare(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text(json.dumps(content))


def pinned(name, **options):
    spec = as_spec({"features": {"text": {"kind": "text", "embed": name, **options}}})
    return ENCODERS.pin(spec).features["text"]


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda v: v[0]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda v: v.mean(axis=0)),
        ({"pooling_mode_max_tokens": True}, lambda v: v.max(axis=0)),
        ({"pooling_mode": "lasttoken"}, lambda v: v[-1]),
    ],
)
def test_it_follows_the_encoders_pooling_and_length(encoder, config, pool):
    length = {"max_seq_length": 4}
    declare(encoder, {"1_Pooling/config.json": config, "sentence_bert_config.json": length})
    words, text = ["refund", "crash", "soup", "pizza", "error"], pinned(encoder)
    each = np.array([ENCODERS.embed(text, word) for word in words])
    assert ENCODERS.embed(text, " ".join(words)) == pytest.approx(pool(each[:4]), abs=1e-6)
    # A model that was stored before the pooling was recorded has sums of means.
    stored = spec_of(encoder, text.embed_sha256).features["text"]
    assert ENCODERS.embed(stored, " ".join(words)) == pytest.approx(each.mean(axis=0), abs=1e-6)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"1_Pooling/config.json": {"pooling_mode": "weightedmean"}}, "pools by weightedmean"),
        ({"1_Pooling/config.json": {"pooling_mode": ["cls", "max"]}}, "pools by cls and max"),
        ({"modules.json": [{"type": "models.Dense", "path": "2_Dense"}]}, "a Dense layer"),
    ],
)
def test_an_encoder_that_cannot_be_followed_is_refused(encoder, files, cause):
    declare(encoder, files)
    with pytest.raises(SetupError, match=cause):
        pinned(encoder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub in folders, with one model. Returns the commits of its main branch, newest last."""
    import huggingface_hub

    class Absent(huggingface_hub.errors.RemoteEntryNotFoundError):
        __init__ = Exception.__init__

    def download(name, file, revision=None):
        if not (path := tmp_path / (revision or main[-1]) / file).exists():
            raise Absent
        return str(path)

    main = ["a" * 40]
    for seed, commit in enumerate("abc"):
        write_encoder(tmp_path / (commit * 40), seed)
    for name, function in {
        "hf_hub_download": download,
        "try_to_load_from_cache": lambda *_, **__: None,
        "get_hf_file_metadata": lambda _: SimpleNamespace(commit_hash=main[-1]),
        "list_repo_commits": lambda _: [SimpleNamespace(commit_id=commit) for commit in main],
    }.items():
        monkeypatch.setattr(huggingface_hub, name, function)
    monkeypatch.setattr(ENCODERS, "_loadings", {})
    monkeypatch.setenv("TALLYBAYES_ENCODERS", "owner/model")
    return main


def test_a_hubs_model_is_pinned_to_its_revision(hub):
    with pytest.raises(SetupError, match="does not say how it pools its tokens; set embed_pooling"):
        pinned("owner/model")
    text = pinned("owner/model", embed_pooling="mean")
    assert text.embed_revision == hub[0]
    hub.append("b" * 40)
    assert Encoders().embed(text, "refund") == pytest.approx(ENCODERS.embed(text, "refund"))
    with pytest.raises(SetupError, match="no commit of its main branch"):
        pinned("owner/model", embed_pooling="mean", embed_revision="c" * 40)


def test_telemetry_is_off_before_the_runtime_starts(encoder):
    program = f"""
import os, sys, tallybayes
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
def stop(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(stop)
tallybayes.Model({{"label": "y", "features": {{"t": {{"kind": "text", "embed": {encoder!r}}}}}}})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"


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
