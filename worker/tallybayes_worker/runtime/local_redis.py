"""A Redis that we start: persistent under `serve`, and thrown away after `demo`."""

import fcntl
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Self

from tallybayes.errors import SetupError, Unavailable
from tallybayes.store.database import Database

HOW_TO_INSTALL = (
    "install one with `apt install redis-server`, `brew install redis` "
    "or `conda install -c conda-forge redis-server`"
)
# Plain AOF, without an RDB preamble, opens in Redis and in Valkey alike.
DURABLE = ("--appendonly", "yes", "--aof-use-rdb-preamble", "no")

# The server's stdin is a pipe from us. However we end, it closes, and the watcher stops the server.
_WATCHED = 'exec 3<&0; (read _ <&3; kill 0) & exec "$@"'
_LOOPBACK = "127.0.0.1"


def find_binary() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def free_port(*preferred: int) -> int:
    """The first of those that is free on loopback, or else any that is."""
    for port in preferred:
        with suppress(OSError), socket.create_server((_LOOPBACK, port)):
            return port
    with socket.create_server((_LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


@dataclass
class Server:
    """A child process on loopback, which ends when this one does."""

    binary: str
    folder: Path
    port: int
    options: Sequence[str] = DURABLE
    inherited: Sequence[int] = ()  # descriptors that it holds for as long as it lives

    def __post_init__(self) -> None:
        self.url = f"redis://{_LOOPBACK}:{self.port}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once it answers, however long its data takes to load."""
        where = "--bind", _LOOPBACK, "--port", str(self.port), "--dir", self.folder.resolve()
        with (path := self.folder / "redis.log").open("wb") as log:
            self.process = subprocess.Popen(
                ["sh", "-c", _WATCHED, "sh", self.binary, *self.options, *where, "--save", ""],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=self.inherited,
                start_new_session=True,
            )
        with closing(Database(self.url)) as database:
            while self.process.poll() is None:
                with suppress(Unavailable):
                    with suppress(SetupError):  # it wants a password, so it is up
                        database.link("").call("PING")
                    return
                time.sleep(0.01)
        self.stop()
        said = " ".join(path.read_text(errors="replace").splitlines()[-2:])
        raise SetupError(f"{self.binary} did not start: {said}")

    def stop(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait()

    def revive(self) -> bool:
        """Start it again if it has died. Returns whether it had."""
        if died := self.process.poll() is not None:
            self.stop()
            self.start()
        return died


def find_local(folder: Path) -> str | None:
    """The URL of the server that a `serve` is running on that folder, if one is."""
    with suppress(FileNotFoundError), (folder / "serve.lock").open() as lock:
        if not _try_lock(lock, fcntl.LOCK_SH):
            return lock.read() or None
    return None


@contextmanager
def local(folder: Path) -> Iterator[Server | str]:
    """Start the persistent server; or, if another `serve` has, give its URL."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "serve.lock").open("a+") as ours, (folder / "data.lock").open("a+") as data:
        while not _try_lock(ours, fcntl.LOCK_EX):
            if url := find_local(folder):
                yield url
                return
            time.sleep(0.05)
        if not (binary := find_binary()):
            raise SetupError(
                "no Redis URL was given, and neither redis-server nor valkey-server is on PATH; "
                f"pass --redis URL, or {HOW_TO_INSTALL}"
            )
        ours.seek(0)
        last_port = int(ours.read().rpartition(":")[2] or 6379)
        ours.truncate(0)
        # Redis takes no lock of its own. The last one may still be saving, and it holds this one.
        fcntl.flock(data, fcntl.LOCK_EX)
        with Server(binary, folder, free_port(last_port), DURABLE, [data.fileno()]) as server:
            print(server.url, end="", file=ours, flush=True)
            yield server


@contextmanager
def throwaway() -> Iterator[tuple[str, str]]:
    """A URL, and what is behind it: a real server if one is installed."""
    if binary := find_binary():
        with (
            TemporaryDirectory(prefix="tallybayes-") as folder,
            Server(binary, Path(folder), free_port()) as server,
        ):
            yield server.url, Path(binary).name
    else:
        with fake() as url:
            yield url, "fakeredis"


@contextmanager
def fake() -> Iterator[str]:
    try:
        from fakeredis import TcpFakeServer
    except ModuleNotFoundError:
        raise SetupError(
            f"no Redis is installed; {HOW_TO_INSTALL}, "
            "or get a slow stand-in with pip install 'tallybayes[demo]'"
        ) from None

    with TcpFakeServer((_LOOPBACK, 0)) as server:
        server.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its clients' too
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"redis://{_LOOPBACK}:{server.server_address[1]}"
        finally:
            server.shutdown()


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
