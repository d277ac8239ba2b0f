"""From a spec to the classifier that it describes."""

from tallybayes.binning import fit_bins
from tallybayes.classifier import Classifier
from tallybayes.columns import Batch
from tallybayes.spec import Spec

SAMPLE_ROWS = 1000  # of a file, for whatever is fitted once


def fit_spec(spec: Spec, sample: Batch | None) -> Spec:
    """Settle what is chosen once, when a model is created."""
    return spec if sample is None else fit_bins(spec, sample)


def new_classifier(spec: Spec) -> Classifier:
    return Classifier(spec)
