"""A run outlives the process that began it. Every worker ends by SIGKILL, so nothing is flushed at exit."""

import json
import signal
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from governor import Governor

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("worker.py")


@pytest.fixture(params=["sqlite", "redis"])
def url(request, tmp_path):
    return (
        request.getfixturevalue("redis_url")
        if request.param == "redis"
        else f"sqlite:///{tmp_path}/governor.db"
    )


def work(url, mode, part):
    """The thread's tool messages once the worker has done its part."""
    done = subprocess.run(
        [sys.executable, WORKER, url, mode, part], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    return json.loads(done.stdout or "[]")


def assert_one_whole_run(url):
    (run,) = Governor(store=url).runs()
    assert (run.status, run.state, run.spent.usd) == ("completed", "SEEN", Decimal(2))
    assert Path("effects").read_text().split() == ["look", "pay"]
    return run


def test_another_process_finishes_a_run_that_waits_for_approval(url):
    work(url, "sync", "ask")
    assert Governor(store=url).report("last").status == "waiting"
    _, paid, again = work(url, "async", "approve")
    assert (paid, "max_calls" in again) == ("paid", True)
    steps = {step.id: step for step in assert_one_whole_run(url).steps}
    assert "scripted#2" in steps["pay#2"].upstream


def test_a_call_that_its_process_died_in_is_charged_and_not_run_again(url):
    work(url, "async", "ask")
    work(url, "sync", "approve and die")
    assert "outcome is unknown" in work(url, "sync", "go on")[1]
    assert_one_whole_run(url)
