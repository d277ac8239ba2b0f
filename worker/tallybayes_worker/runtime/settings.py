"""A worker's settings, from `TALLYBAYES_*` variables and flags, and the constants that pace it."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from tallybayes.errors import SetupError
from tallybayes.snapshot.checkpoint import SEGMENT_BYTES
from tallybayes.spec import seconds
from tallybayes.store.database import PREFIX

Seconds = Annotated[float, BeforeValidator(seconds)]


def _data_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "tallybayes"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TALLYBAYES_", env_ignore_empty=True, frozen=True)

    redis_url: SecretStr | None = Field(default=None, description="The server.")
    prefix: str = Field(default=PREFIX, description="What every key starts with.")
    data_dir: Path = Field(default_factory=_data_home, description="The local Redis's folder.")
    allow_eviction: bool = Field(default=False, description="Accept an allkeys-* policy.")

    batch: int = Field(default=4000, gt=0, le=5000, description="Most entries handled at once.")
    reclaim_after: Seconds = Field(default=10, gt=0, description="Idle time before a takeover.")
    retain: Seconds = Field(default=60, description="How long acknowledged entries are kept.")
    drop_after: Seconds = Field(default=30, gt=0, description="When a waiting request is stale.")

    replica_memory: ByteSize = Field(default=ByteSize(10**9), description="For all loaded models.")
    unload_after: Seconds = Field(default=600, gt=0, description="Idle time before unloading.")

    metrics_host: str = Field(default="127.0.0.1", description="Where /metrics listens.")
    metrics_port: int | None = Field(default=None, ge=0, le=65535, description="0 for none.")
    log_format: Literal["plain", "json"] = "plain"

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """A flag that is None was not given."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].removeprefix("Value error, ")
            raise SetupError(f"TALLYBAYES_{str(problem['loc'][0]).upper()}: {cause}") from None


@dataclass(frozen=True)
class Tuning:
    """The constants that pace a worker. Tests pass in others."""

    clock: Callable[[], float] = time.monotonic

    # Waiting.
    block_s: float = 0.25
    following_block_s: float = 0.01  # while changes flow, so that few pile up before an entry
    shared_block_s: float = 0.004  # while idle models may wake meanwhile
    poll_s: float = 0.002  # where nothing can be blocked on
    held_poll_s: float = 0.02  # while a repair keeps trainers from committing
    encoder_poll_s: float = 0.05  # while another thread loads a model's encoder
    stand_in_after_s: float = 0.4  # of loading a repaired model, after which the old one answers
    idle_after_s: float = 1.0
    first_backoff_s: float = 0.02
    longest_backoff_s: float = 1.0
    first_pause_s: float = 1.0
    longest_pause_s: float = 15.0

    # Maintenance.
    maintenance_s: float = 1.0
    maintenance_per_s: float = 50  # of all models together
    dead_after_s: float = 600

    # Finding models.
    discovery_s: float = 0.5
    scan_page_s: float = 0.05
    scan_rest_s: float = 5.0

    # Batches.
    first_batch: int = 16
    shared_batch: int = 1000  # with several models, whose requests wait behind it in Redis
    load_slice_s: float = 0.005  # of loading one model, before the others get a turn
    answer_slice_s: float = 0.01  # the same for a batch of requests
    commit_cells: int = 200_000  # a request may have to wait for one commit, and then to apply it
    commit_cells_beside_requests: int = 40_000
    turn_patience_s: float = 1.0  # with another trainer that holds earlier entries

    # Checkpoints.
    log_bytes: int = 2**18  # so short a log is not worth folding
    log_grace_s: float = 1.5  # for replicas that are behind, before what was folded is trimmed
    erase_after_s: float = 10.0  # from one fold to the next, if a row was forgotten
    segment_bytes: int = SEGMENT_BYTES
    segments_per_turn: int = 6

    # Poisonous entries.
    suspect_deliveries: int = 3
    tries_alone: int = 3
    most_poisonous: int = 20  # entries in a row; past this the fault is ours
