"""Loading the ONNX models that embed text. A process shares each among all its models.

Whoever may create a model chooses its encoder's name, and that must not decide what a shared
worker downloads or opens. So only these are loaded: the encoders in `TALLYBAYES_ENCODERS`, and
those of a spec that the process's user gave it.
"""

import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tallybayes.data.columns import Floats
from tallybayes.errors import SetupError, Unavailable
from tallybayes.features.text import TextSpec, embedded
from tallybayes.spec import Spec

DEFAULT_ENCODER = "Xenova/all-MiniLM-L6-v2"

_WEIGHTS, _TOKENIZER = "onnx/model.onnx", "tokenizer.json"
_USUAL = "mean", 256  # the pooling and the tokens read, where nothing says otherwise
_CHARS_PER_TOKEN = 10  # at most, so that a long text is not cut into tokens in vain
_REMEMBERED_TEXTS = 4096
_FAILURE_LASTS_S = 1.0  # so that every model that waited hears of it

_POOL: dict[str, Callable[[Any], Any]] = {
    "mean": lambda tokens: tokens.mean(axis=0),
    "max": lambda tokens: tokens.max(axis=0),
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
}


class EncoderLoading(Unavailable):
    """The encoder is being loaded on another thread. Try again soon."""


class Encoder:
    """A transformer and its tokenizer, from a folder or from one commit of a hub's model."""

    def __init__(self, name: str, revision: str | None) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read when the library starts
        import onnxruntime  # type: ignore[import-untyped]

        onnxruntime.disable_telemetry_events()
        self.name, self.revision = name, None if Path(name).is_dir() else _commit(name, revision)
        weights, self._tokenizer_json = self._read(_WEIGHTS), self._read(_TOKENIZER)
        digest = hashlib.sha256(weights)
        digest.update(self._tokenizer_json)
        self.digest = digest.hexdigest()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._tokenizer = lru_cache(8)(self._new_tokenizer)
        self._remembered = lru_cache(_REMEMBERED_TEXTS)(self._run)
        self.encode("a", *_USUAL)  # a model of another sort fails here, and not on an event

    def encode(self, text: str, pooling: str, tokens: int) -> Floats:
        return self._remembered(text[: _CHARS_PER_TOKEN * tokens], pooling, tokens).astype(float)

    @cached_property
    def declared(self) -> tuple[str | None, int]:
        """Its pooling and its length, from the files of sentence-transformers."""
        if self.name == DEFAULT_ENCODER:  # a conversion that leaves those files out
            return _USUAL
        pooling = None if self.revision else _USUAL[0]
        modules = self._config("modules.json") or [{"type": "Pooling", "path": "1_Pooling"}]
        for module in modules:
            kind = module["type"].rpartition(".")[2]
            if kind not in ("Transformer", "Pooling", "Normalize"):
                raise ValueError(f"it has a {kind} layer outside its ONNX file")
            if kind == "Pooling" and (config := self._config(f"{module['path']}/config.json")):
                pooling = _pooling_in(config)
        length = self._config("sentence_bert_config.json").get("max_seq_length")
        return pooling, length or _USUAL[1]

    def _run(self, text: str, pooling: str, tokens: int) -> np.ndarray[Any, Any]:
        """One text a call: padding would change its vector."""
        ids = np.array([self._tokenizer(tokens).encode(text).ids or [0]], np.int64)
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        output = self._session.run(None, {name: given[name] for name in self._inputs})[0]
        # A copy, or one token's vector would keep all the others in memory.
        return np.array(_POOL[pooling](output.reshape(-1, output.shape[-1])))

    def _new_tokenizer(self, tokens: int) -> Any:
        import tokenizers

        settings = tokenizers.Tokenizer.from_str(self._tokenizer_json.decode())
        settings.padding, settings.truncation = None, tokenizers.Truncation(max_length=tokens)
        return settings.compile()

    def _read(self, file: str) -> bytes:
        if self.revision:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(self.name, file, revision=self.revision)).read_bytes()
        path = Path(self.name, file)
        at_top = file == _WEIGHTS and not path.exists()
        return (Path(self.name, path.name) if at_top else path).read_bytes()

    def _config(self, file: str) -> Any:
        """Empty if there is no such file. A hub that does not answer is an error."""
        from huggingface_hub.errors import RemoteEntryNotFoundError

        absent = RemoteEntryNotFoundError if self.revision else FileNotFoundError
        try:
            return json.loads(self._read(file))
        except absent:
            return {}


class Encoders:
    def __init__(self) -> None:
        self._trusted: set[str] = set()
        self._loadings: dict[tuple[str, str | None], Future[Encoder]] = {}  # by name and revision
        self._lock = threading.Lock()

    def __reduce__(self) -> str:
        """A pickled model refers to the process's one instance."""
        return "ENCODERS"

    def trust(self, spec: Spec) -> Spec:
        """Allow that spec's encoders. Only for one from this process's user."""
        self._trusted |= {str(text.embed) for text in embedded(spec).values()}
        return spec

    def pin(self, spec: Spec) -> Spec:
        """Settle all that a new feature's vectors depend on, so that they never change."""
        pinned = {name: self._pinned(text) for name, text in embedded(spec).items()}
        return spec.but(features=spec.features | pinned) if pinned else spec

    def embed(self, options: TextSpec, text: str, wait: bool = True) -> Floats:
        """A text's vector. The encoder is loaded on first use, which a worker does not wait for."""
        options = self._pinned(options)
        encoder = self._find(options, wait)
        if options.embed_sha256 != encoder.digest:
            raise SetupError(
                f"the encoder {encoder.name!r} has other weights than this model was created with: "
                f"their SHA-256 is {encoder.digest}, and embed_sha256 is {options.embed_sha256!r}"
            )
        pooling, tokens = options.embed_pooling or _USUAL[0], options.embed_tokens or _USUAL[1]
        return encoder.encode(text, pooling, tokens)

    def _pinned(self, options: TextSpec) -> TextSpec:
        if options.is_fitted:
            return options
        encoder, tokens = self._find(options, wait=True), None
        pooling: str | None = options.embed_pooling
        if not (pooling and options.embed_tokens):
            try:
                declared, tokens = encoder.declared
            except Exception as error:
                raise _cannot_load(encoder.name, error) from None
            pooling = pooling or declared
        if pooling not in _POOL:
            says = f"pools by {pooling}" if pooling else "does not say how it pools its tokens"
            raise SetupError(
                f"the encoder {encoder.name!r} {says}; set embed_pooling to one of "
                f"{', '.join(_POOL)}, as its documentation says, or choose another"
            )
        files = {"embed_sha256": encoder.digest, "embed_revision": encoder.revision}
        reading = {"embed_pooling": pooling, "embed_tokens": options.embed_tokens or tokens}
        return options.model_copy(update=files | reading)

    def _find(self, options: TextSpec, wait: bool) -> Encoder:
        name, listed = str(options.embed), os.environ.get("TALLYBAYES_ENCODERS") or DEFAULT_ENCODER
        if name not in self._trusted and name not in map(str.strip, listed.split(",")):
            raise SetupError(f"the encoder {name!r} is not in TALLYBAYES_ENCODERS")
        key = name, None if Path(name).is_dir() else options.embed_revision
        with self._lock:
            loading = self._loadings.get(key)
            if not loading or (wait and loading.done() and loading.exception()):
                loading = self._loadings[key] = Future()
                # A daemon, so that a hub that hangs cannot keep the process from ending.
                threading.Thread(target=self._load, args=[loading, *key], daemon=True).start()
        if not (wait or loading.done()):
            raise EncoderLoading(f"the encoder {name!r} is loading")
        return loading.result()

    def _load(self, loading: Future[Encoder], name: str, revision: str | None) -> None:
        try:
            encoder = Encoder(name, revision)
            self._loadings.setdefault((name, encoder.revision), loading)
            loading.set_result(encoder)
        except Exception as error:  # the three libraries share no base class for their errors
            loading.set_exception(_cannot_load(name, error))
            time.sleep(_FAILURE_LASTS_S)
            with self._lock:
                if self._loadings.get((name, revision)) is loading:
                    del self._loadings[name, revision]


def _cannot_load(name: str, error: Exception) -> SetupError:
    if isinstance(error, ImportError):
        return SetupError("embed needs the embed extra: pip install 'tallybayes[embed]'")
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    return SetupError(f"the encoder {name!r} cannot be loaded: {cause}")


def _commit(name: str, revision: str | None) -> str:
    """That revision; or with none, the one that is in the cache, or else the hub's latest."""
    import huggingface_hub as hub

    if Path(name).is_absolute() or name.startswith("."):
        raise FileNotFoundError("there is no such folder")
    if isinstance(cached := hub.try_to_load_from_cache(name, _TOKENIZER, revision=revision), str):
        return Path(cached).parent.name
    if not revision:
        return Path(hub.hf_hub_download(name, _TOKENIZER)).parent.name
    # The hub also serves the commits of pull requests, which anyone may open.
    latest = hub.get_hf_file_metadata(hub.hf_hub_url(name, _TOKENIZER)).commit_hash
    if revision != latest and all(c.commit_id != revision for c in hub.list_repo_commits(name)):
        raise ValueError(f"{revision} is no commit of its main branch")
    return revision


def _pooling_in(config: dict[str, Any]) -> str:
    """One key names the mode, or each mode has a flag."""
    flags = (re.match(r"pooling_mode_([a-z]+)", key) for key, is_on in config.items() if is_on)
    modes = config.get("pooling_mode") or [flag[1] for flag in flags if flag]
    return modes if isinstance(modes, str) else " and ".join(modes)


ENCODERS = Encoders()
