"""The feature kinds. Importing one registers it; `base` says what it must provide."""

from tallybayes.features import categorical, datetime, numeric, text, vector

__all__ = ["categorical", "datetime", "numeric", "text", "vector"]
