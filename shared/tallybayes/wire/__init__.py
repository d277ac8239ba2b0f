"""Stream entries and replies as bytes: see docs/wire.md."""
