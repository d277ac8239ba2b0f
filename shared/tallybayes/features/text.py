"""The options of the `text` kind."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tallybayes.features.base import PrunedSpec
from tallybayes.features.text_models import Bernoulli, Complement, Multinomial, TokenModel
from tallybayes.features.tokens import TextField, Tokenizer
from tallybayes.features.vector import EmbeddedTextField, Encoder, Vector
from tallybayes.features.weighted_text import Weighted
from tallybayes.spec import Formerly, Spec, register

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
    embed: str | None = Field(default=None, min_length=1, max_length=1000)
    embed_sha256: str | None = Field(default=None, min_length=1, max_length=64)

    takes_arrays = True
    # From an encoder's name and digest. That is I/O, so `tallybayes.encoders` supplies it.
    find_encoder: ClassVar[Callable[[str, str | None], Encoder]]

    @model_validator(mode="after")
    def _can_embed(self) -> Self:
        if self.embed and self.model != "weighted":
            raise ValueError('embed needs model = "weighted"')
        if self.embed_sha256 and not self.embed:
            raise ValueError("embed_sha256 needs embed")
        return self

    def parser(self, name: str, spec: Spec) -> TextField | EmbeddedTextField:
        tokenizer = Tokenizer(self.ngrams, self.normalize, once=self.model == "bernoulli")
        if self.model == "weighted":
            tokenizer = Tokenizer(max(self.ngrams, 2), normalized=True, grams=True, once=True)
        text = TextField(name, spec, tokenizer)
        if self.embed is None:
            return text
        encoder = partial(TextSpec.find_encoder, self.embed, self.embed_sha256)
        return EmbeddedTextField(text, spec, encoder)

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

    def fitted(self, name: str, sample: Any) -> Self:
        digest = TextSpec.find_encoder(self.embed or "", None).digest
        return self.model_copy(update={"embed_sha256": digest})

    def inheriting(self, stored: Self) -> Self:
        if self.embed_sha256 or self.embed != stored.embed:
            return self
        return self.model_copy(update={"embed_sha256": stored.embed_sha256})


def encoder_names(spec: Spec) -> set[str]:
    return {own.embed for own in spec.features.values() if isinstance(own, TextSpec) and own.embed}


def without_encoders(spec: Spec) -> Spec:
    """A spec that takes and rejects the same rows, for checking them without embedding any."""
    features = {
        name: own.model_copy(update={"embed": None, "embed_sha256": None})
        if isinstance(own, TextSpec)
        else own
        for name, own in spec.features.items()
    }
    return spec.model_copy(update={"features": features})
