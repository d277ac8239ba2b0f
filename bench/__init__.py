"""The service beside its peers, in one run. docs/benchmarks.md gives the method."""

import os

# As in the workers. It must be set before NumPy loads, and the peers get the same.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
