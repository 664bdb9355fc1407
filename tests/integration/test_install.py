"""The package works once installed, away from the checkout. Its dependencies are the test environment's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.store_fixtures import require

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def run(*command, codes=(0,), **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode in codes, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the files as they are now, less those that git would ignore."""
    require("git")
    run("git", "init", folder)
    git = ["git", "--git-dir", folder / ".git", "--work-tree", ROOT]
    run(*git, "add", ".", cwd=ROOT)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run(*git, *settings, "commit", "--no-verify", "--message", "All files")
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_command_works(tmp_path, monkeypatch, source):
    target = tmp_path / "installed"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", target, source(tmp_path / "source"))
    monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)

    where = "import governor as a, governor_langchain as b; print(a.__file__, b.__file__, sep='\\n')"
    assert [Path(file).parents[1] for file in run(sys.executable, "-c", where).splitlines()] == [target] * 2

    governor = target / "bin" / "governor"
    assert "BUDGET_EXCEEDED_LLM" in run(governor, "demo")
    assert "query_orders#1" in run(governor, "why", "last", codes=(0, 1))
    run(governor, "init")
    assert "valid" in run(governor, "check")
