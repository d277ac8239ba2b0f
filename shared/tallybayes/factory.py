"""From a spec to the classifier that it describes."""

import numpy as np

from tallybayes.adaptive import Ensemble, choose_pairs
from tallybayes.data.columns import Batch
from tallybayes.encoders import ENCODERS
from tallybayes.learning.classifier import OnlineClassifier
from tallybayes.learning.naive_bayes import WORKING_SET, NaiveBayes
from tallybayes.learning.state import State
from tallybayes.learning.tags import TagClassifier, TagScorer
from tallybayes.spec import Spec

SAMPLE_ROWS = 1000  # of a file, for whatever is fitted once


def fit_spec(spec: Spec, sample: Batch | None) -> Spec:
    """Settle what is chosen once, when a model is created."""
    spec = ENCODERS.pin(spec)
    columns = {} if sample is None else sample.features
    features = {
        name: feature if feature.is_fitted else feature.fitted(name, columns.get(name))
        for name, feature in spec.features.items()
    }
    spec = spec.but(features=features)
    if sample is not None:
        sample = sample.take(np.arange(min(len(sample), SAMPLE_ROWS)))
    fitted = all(feature.is_fitted for feature in spec.features.values())
    if spec.adaptive and spec.pairs is None and fitted:
        spec = spec.but(pairs=choose_pairs(spec, sample))
    return spec


def without_ids(spec: Spec) -> Spec:
    """For reading events where no ids are kept, and so without the settings that need them."""
    return spec.but(id_field=None, audit=0, default_label=None, default_after=None)


def new_classifier(spec: Spec, working_set: int = WORKING_SET) -> OnlineClassifier:
    scorer = TagScorer if spec.multilabel else Ensemble if spec.adaptive else NaiveBayes
    classifier = (TagClassifier if spec.multilabel else OnlineClassifier)(State(spec), scorer)
    classifier.scorer.most_at_once = working_set
    return classifier
