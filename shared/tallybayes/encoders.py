"""Loading the ONNX models that embed text. A process shares each among all its models.

Whoever may create a model chooses its encoder's name, and that must not decide what a shared
worker downloads or opens. So only these are loaded: the encoders in `TALLYBAYES_ENCODERS`, and
those of a spec that the process's own user gave it.
"""

import hashlib
import os
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tallybayes.data.columns import Floats
from tallybayes.errors import SetupError
from tallybayes.features.text import TextSpec, encoder_names
from tallybayes.spec import Spec

DEFAULT_ENCODER = "Xenova/all-MiniLM-L6-v2"

_WEIGHTS, _TOKENIZER = "onnx/model.onnx", "tokenizer.json"
_MOST_TOKENS = 256
_MOST_CHARS = 10 * _MOST_TOKENS
_REMEMBERED_TEXTS = 4096


class OnnxEncoder:
    """The mean of a transformer's token vectors. One text a call: padding would change them."""

    def __init__(self, weights: bytes, tokenizer: bytes) -> None:
        import onnxruntime  # type: ignore[import-untyped]
        import tokenizers

        digest = hashlib.sha256(weights)
        digest.update(tokenizer)
        self.digest = digest.hexdigest()
        settings = tokenizers.Tokenizer.from_str(tokenizer.decode())
        settings.padding, settings.truncation = None, tokenizers.Truncation(max_length=_MOST_TOKENS)
        self._tokenizer = settings.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._remembered = lru_cache(_REMEMBERED_TEXTS)(self._run)
        self.encode("a")  # a model of another sort fails here, and not on an event

    def encode(self, text: str) -> Floats:
        return self._remembered(text[:_MOST_CHARS]).astype(float)

    def _run(self, text: str) -> np.ndarray[Any, Any]:
        ids = np.array([self._tokenizer.encode(text).ids or [0]], np.int64)
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        output = self._session.run(None, {name: given[name] for name in self._inputs})[0]
        vector: np.ndarray[Any, Any] = output.reshape(-1, output.shape[-1]).mean(axis=0)
        return vector


class Encoders:
    def __init__(self) -> None:
        self._trusted: set[str] = set()
        self._loaded: dict[str, OnnxEncoder] = {}
        self._lock = threading.Lock()

    def trust(self, spec: Spec) -> Spec:
        """Allow that spec's encoders. Only for one from this process's own user."""
        self._trusted |= encoder_names(spec)
        return spec

    def find(self, name: str, digest: str | None) -> OnnxEncoder:
        """The encoder, loaded on first use. With a digest, it must have exactly those weights."""
        listed = os.environ.get("TALLYBAYES_ENCODERS") or DEFAULT_ENCODER
        if name not in self._trusted and name not in map(str.strip, listed.split(",")):
            raise SetupError(f"the encoder {name!r} is not in TALLYBAYES_ENCODERS")
        if name not in self._loaded:
            with self._lock:
                self._loaded[name] = self._loaded.get(name) or _load(name)
        if digest not in (None, (encoder := self._loaded[name]).digest):
            raise SetupError(
                f"the encoder {name!r} has other weights than this model was created with: "
                f"their SHA-256 is {encoder.digest}, and embed_sha256 is {digest!r}"
            )
        return encoder


def _load(name: str) -> OnnxEncoder:
    try:
        return OnnxEncoder(*(_fetch(name, file).read_bytes() for file in (_WEIGHTS, _TOKENIZER)))
    except ImportError:
        raise SetupError("embed needs the embed extra: pip install 'tallybayes[embed]'") from None
    except Exception as error:  # the three libraries share no base class for their errors
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise SetupError(f"the encoder {name!r} cannot be loaded: {cause}") from None


def _fetch(name: str, file: str) -> Path:
    if (folder := Path(name)).is_dir():
        return folder / file if (folder / file).exists() else folder / Path(file).name
    if folder.is_absolute() or name.startswith("."):
        raise FileNotFoundError("there is no such folder")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file)
    return Path(cached if isinstance(cached, str) else hf_hub_download(name, file))


ENCODERS = Encoders()
TextSpec.find_encoder = ENCODERS.find
