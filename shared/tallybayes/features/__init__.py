"""The feature kinds, each behind the interface in `base`."""

from typing import Any

from tallybayes.features.base import Feature
from tallybayes.features.bernoulli import Bernoulli
from tallybayes.features.binned import Binned
from tallybayes.features.categorical import Categorical
from tallybayes.features.gaussian import Gaussian
from tallybayes.features.text import Complement, Multinomial
from tallybayes.spec import Spec, TextSpec

_KINDS: dict[str, type[Feature[Any]]] = {
    "categorical": Categorical,
    "binned": Binned,
    "gaussian": Gaussian,
    "multinomial": Multinomial,
    "complement": Complement,
    "bernoulli": Bernoulli,
}


def new_feature(name: str, spec: Spec) -> Feature[Any]:
    own = spec.features[name]
    return _KINDS[own.model if isinstance(own, TextSpec) else own.kind](name, spec)
