"""Earlier releases, unpacked from git history so that they can write stores and run clients."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Release:
    def __init__(self, folder):
        self.variables = {"PYTHONPATH": f"{folder / 'shared'}{os.pathsep}{folder / 'worker'}"}
        assert self.python("import tallybayes; print(tallybayes.__file__)").startswith(str(folder))

    def run(self, *arguments):
        command = [sys.executable, *map(str, arguments)]
        env = os.environ | self.variables
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    def python(self, code, *arguments):
        done = self.run("-c", code, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, code, *arguments):
        return json.loads(self.python(code, *arguments))

    def cli(self, *arguments):
        done = self.run("-m", "tallybayes_worker", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return _unpack("a9f8765", tmp_path_factory)


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    return _unpack("d16bf84", tmp_path_factory)


def _unpack(commit, tmp_path_factory):
    command = ["git", "-C", ROOT, "archive", commit, "shared", "worker"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this checkout's history lacks {commit}; the frozen fixtures stand in")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return Release(folder)
