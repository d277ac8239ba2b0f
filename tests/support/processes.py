"""The `tallybayes` command: as a real process, or in this one where that is enough."""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import suppress
from typing import NamedTuple

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.rig import until
from tallybayes_worker.cli import main

COMMAND = [sys.executable, "-m", "tallybayes_worker"]


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one line that a failure prints last."""
        assert self.code != 0, self.out
        line = self.err.splitlines()[-1]
        assert line.startswith("error: ")
        assert "Traceback" not in self.err
        return line


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("wb") as file:
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)

    @property
    def log(self):
        return self._log.read_text()

    def await_log(self, text, times=1):
        until(lambda: self.log.count(text) >= times or self.poll() is not None)
        assert self.log.count(text) >= times, self.log
        return self

    def end(self):
        self.terminate()
        return self.wait(30)


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tallybayes", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Result(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def spawn(tmp_path):
    started = []

    def start(*arguments, program=COMMAND, cwd=tmp_path, **variables):
        log, env = tmp_path / f"process{len(started)}.log", os.environ | variables
        started.append(Process([*program, *map(str, arguments)], log, env=env, cwd=cwd))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def fetch(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=10) as response:
        return response.read().decode()


def try_fetch(url):
    with suppress(OSError):
        return fetch(url)
    return None


def samples(page):
    """Each sample's value, under its name without the prefix and its labels' other values."""
    return {
        (s.name.removeprefix("tallybayes_"), *(v for k, v in s.labels.items() if k != "model")): (
            s.value
        )
        for family in text_string_to_metric_families(page)
        for s in family.samples
    }
