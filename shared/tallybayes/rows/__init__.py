"""All that is kept of a row: under its id, in the history, and while it is deferred. No I/O."""
