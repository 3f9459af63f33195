"""Install third-party servers once per user, in $XDG_CACHE_HOME/kinesis-vcr-tests."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import pytest

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kinesis-vcr-tests"


def install_conda_package(name, version):
    """Return the directory of the package's executables."""
    directory = CACHE_DIRECTORY / f"{name}-{version}"
    options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix", directory]
    _install_once(directory, ["micromamba", "create", *options, f"{name}={version}"])
    return directory / "bin"


def install_npm_package(name, version):
    """Return the package's directory."""
    directory = CACHE_DIRECTORY / f"{name}-{version}"
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefix", directory]
    _install_once(directory, ["npm", "install", *options, f"{name}@{version}"])
    return directory / "node_modules" / name


def unpack_maven_artifact(coordinates):
    """Return the directory with the contents of GROUP:ARTIFACT:VERSION:PACKAGING:CLASSIFIER."""
    _, name, version, *_ = coordinates.split(":")
    directory = CACHE_DIRECTORY / f"{name}-{version}"
    options = [f"-Dartifact={coordinates}", f"-DoutputDirectory={directory}", "-Dmdep.overWriteReleases=true"]
    _install_once(directory, ["mvn", "--quiet", "--batch-mode", "dependency:unpack", *options])
    return directory


def _install_once(directory, command):
    """Concurrent test runs wait on a file lock. An interrupted installation has no marker file, and is repeated."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    marker = directory / ".installed"
    with Path(f"{directory}.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if marker.exists():
            return
        if not shutil.which(command[0]):
            pytest.fail(f"Installing {directory.name} requires `{command[0]}` on PATH; see docs/testing.md.")
        shutil.rmtree(directory, ignore_errors=True)
        subprocess.run(command, cwd=CACHE_DIRECTORY, check=True)
        marker.touch()
