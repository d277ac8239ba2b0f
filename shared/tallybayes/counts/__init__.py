"""Counters: their keys, the table that holds them, and sums that merge."""
