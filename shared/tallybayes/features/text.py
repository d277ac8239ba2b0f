"""The options of the `text` kind."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tallybayes.features.base import PrunedSpec
from tallybayes.features.text_models import Bernoulli, Complement, Multinomial, TokenModel
from tallybayes.features.tokens import TextField, Tokenizer
from tallybayes.features.vector import EmbeddedTextField, Vector
from tallybayes.features.weighted_text import Weighted
from tallybayes.spec import Formerly, Live, Spec, register

_PINNED = ("embed_sha256", "embed_revision", "embed_pooling", "embed_tokens")
_MODELS: dict[str, type[TokenModel]] = {
    "weighted": Weighted,
    "multinomial": Multinomial,
    "bernoulli": Bernoulli,
    "complement": Complement,
}


@register
class TextSpec(PrunedSpec):
    kind: Literal["text"] = "text"
    model: Annotated[
        Literal["weighted", "multinomial", "bernoulli", "complement"], Formerly("multinomial")
    ] = "weighted"
    ngrams: int = Field(default=1, ge=1, le=5)
    normalize: Annotated[bool, Formerly(False, lambda text: text.model != "weighted")] = True
    strip_markup: Annotated[bool, Formerly(False)] = True
    damping: Annotated[Live[bool], Formerly(False, lambda text: text.model == "weighted")] = True
    embed: str | None = Field(default=None, min_length=1, max_length=1000)
    # These four are settled when the model is created, so that its vectors never change.
    embed_sha256: str | None = Field(default=None, min_length=1, max_length=64)
    embed_revision: str | None = Field(default=None, pattern=r"^[0-9a-f]{40}$")
    embed_pooling: Literal["mean", "max", "cls", "lasttoken"] | None = None
    embed_tokens: int | None = Field(default=None, ge=4, le=2**17)

    takes_arrays = True
    settles = dict.fromkeys(("embed",), _PINNED)

    @model_validator(mode="after")
    def _can_embed(self) -> Self:
        if self.embed and self.model != "weighted":
            raise ValueError('embed needs model = "weighted"')
        for name in _PINNED:
            if getattr(self, name) and not self.embed:
                raise ValueError(f"{name} needs embed")
        return self

    def parser(self, name: str, spec: Spec) -> TextField | EmbeddedTextField:
        tokenizer = Tokenizer(self.ngrams, self.normalize, once=self.model == "bernoulli")
        if self.model == "weighted":
            tokenizer = Tokenizer(max(self.ngrams, 2), normalized=True, grams=True, once=True)
        text = TextField(name, spec, tokenizer, self.strip_markup)
        return EmbeddedTextField(text, spec, self) if self.embed else text

    def statistics(self, name: str, spec: Spec) -> TokenModel:
        return (Vector if self.embed else _MODELS[self.model])(name, spec)

    @property
    def default_prior(self) -> str:
        return "uniform" if self.model == "complement" else "learned"

    @property
    def has_vector(self) -> bool:
        return self.embed is not None

    @property
    def is_fitted(self) -> bool:
        return self.embed is None or self.embed_sha256 is not None


def embedded(spec: Spec) -> dict[str, TextSpec]:
    """The features that need an encoder."""
    return {name: f for name, f in spec.features.items() if isinstance(f, TextSpec) and f.embed}


def without_encoders(spec: Spec) -> Spec:
    """A spec that takes and rejects the same rows, for checking them without embedding any."""
    nothing = dict.fromkeys(("embed", *_PINNED))
    plain = {name: text.model_copy(update=nothing) for name, text in embedded(spec).items()}
    return spec.model_copy(update={"features": spec.features | plain})
