"""A Redis that we start: persistent under `serve`, and thrown away after `demo`."""

import fcntl
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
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


class Server:
    """A child process on loopback, which ends when this one does."""

    def __init__(
        self, binary: str, folder: Path, port: int, options: Sequence[str] = DURABLE
    ) -> None:
        self.port = port
        self.url = f"redis://{_LOOPBACK}:{port}"
        self.inherited: list[int] = []  # descriptors that it holds for as long as it lives
        self._log = folder / "redis.log"
        where = ["--bind", _LOOPBACK, "--port", str(port), "--dir", str(folder.resolve())]
        self._command = [binary, *options, *where, "--save", ""]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once it answers, however long its data takes to load."""
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                ["sh", "-c", _WATCHED, "sh", *self._command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=self.inherited,
                start_new_session=True,
            )
        while self.process.poll() is None:
            if self._answers():
                return
            time.sleep(0.01)
        self.stop()
        said = " ".join(self._log.read_text(errors="replace").splitlines()[-2:])
        raise SetupError(f"{self._command[0]} did not start: {said}")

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

    def _answers(self) -> bool:
        with closing(Database(self.url)) as database:
            try:
                database.link("").call("PING")
            except Unavailable:
                return False
            except SetupError:  # it wants a password, so it is up
                pass
        return True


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
    with ExitStack() as stack:
        ours, data = (
            stack.enter_context((folder / name).open("a+")) for name in ("serve.lock", "data.lock")
        )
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
        last_port = ours.read().rpartition(":")[2]
        ours.truncate(0)
        # Redis takes no lock of its own. The last one may still be saving, and it holds this one.
        fcntl.flock(data, fcntl.LOCK_EX)
        server = Server(binary, folder, free_port(int(last_port or 6379)))
        server.inherited = [data.fileno()]
        with server:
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
