"""`/metrics` and `/healthz`. docs/metrics.md lists every metric."""
