"""`/metrics` and `/healthz`. docs/operations.md lists every metric."""
