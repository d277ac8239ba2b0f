"""The parts of a model's stored state. Commit, export, import and delete all go by this table."""

from typing import Literal, NamedTuple

# How a commit's values join the stored ones. `store/lua/lib/merge.lua` has a function for each.
Merge = Literal[
    "add",
    "overwrite",
    "remove_unchanged",
    "increment",
    "append",
    "score",
    "history",
    "history_edit",
]


class Part(NamedTuple):
    """One Redis key. As plain data, a hash or a sorted set is a dict, and a string is bytes."""

    type: Literal["hash", "zset", "string"]
    merge: Merge
    binary: bool = False  # its values are bytes, not text or numbers
    # For a part that can be large: the sorted set that lists its fields by their last write.
    listed_in: str | None = None

    @property
    def is_numeric(self) -> bool:
        """Whether its values are whole numbers."""
        return self.merge in ("add", "increment", "score")


PARTS: dict[str, Part] = {
    "classes": Part("hash", "add"),
    "names": Part("hash", "overwrite"),
    "checkpoint": Part("hash", "overwrite", binary=True),
    "segments": Part("zset", "score"),
    "memory": Part("hash", "overwrite"),
    "stats": Part("hash", "increment"),
    "window": Part("string", "append", binary=True),
    "served_window": Part("string", "append", binary=True),
    "statuses": Part("string", "append", binary=True),
    "learned": Part("hash", "overwrite", binary=True, listed_in="id_times"),
    "served": Part("hash", "remove_unchanged", binary=True, listed_in="id_times"),
    "id_times": Part("zset", "score"),
    "deferred": Part("hash", "overwrite", binary=True),
    "deferred_order": Part("zset", "score"),
    "deferred_ids": Part("hash", "add"),
    "history": Part("hash", "history", binary=True, listed_in="history_times"),
    "history_times": Part("zset", "score"),
    "history_stats": Part("hash", "increment"),
}

REPLICATED = ("classes", "names", "checkpoint", "segments", "memory")  # what a replica can give
# Each index, with the parts that it lists.
INDEXES = {
    index: tuple(name for name, part in PARTS.items() if part.listed_in == index)
    for index in dict.fromkeys(part.listed_in for part in PARTS.values() if part.listed_in)
}
