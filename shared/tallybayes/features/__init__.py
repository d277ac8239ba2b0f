"""The feature kinds. Importing one registers it; `base` says what it must provide."""

from tallybayes.features import binned, categorical, datetime, gaussian, text, vector

__all__ = ["binned", "categorical", "datetime", "gaussian", "text", "vector"]
