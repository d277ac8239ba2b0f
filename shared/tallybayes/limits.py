"""The stated limits. docs/guarantees.md lists them for users."""

ENTRY_BYTES = 8 * 2**20
ENTRY_ROWS = 100_000
ENTRY_VALUES = 2_000_000  # rows times features; also the tokens of one entry
ENTRY_CONTAINERS = 1_000_000  # arrays and maps in msgpack

VALUE_CHARS = 1_000  # a category, a label, an id or a token
TEXT_CHARS = 100_000
MAGNITUDE = 1e100

FEATURES = 1_000
TAGS = 200  # of one row
BINS = 1_000
WINDOW = 100_000

REPLY_PROBABILITIES = 5_000_000  # rows times classes
EXPLAINED_ROWS = 1_000
CONTEXT_BYTES = 1_024
MODEL_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
