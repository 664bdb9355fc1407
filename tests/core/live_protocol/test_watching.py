"""A watched file, as editors and deployments really change one."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from governor import Governor, ProtocolError
from tests.core.live_protocol.parts import arrived, hash_of, payer, payments, rules
from tests.integration.fleet.support import logged

FILE = Path("protocol.yaml")
FIRST, SECOND = rules(1) + "execution: {max_steps: 10}\n", rules(2) + "execution: {max_steps: 10}\n"


class Watcher:
    """A Governor whose looks at the file happen only in `wait`, by a clock of the test's."""

    def __init__(self, gov, time):
        self.gov, self._time = gov, time

    def wait(self, seconds):
        """Gives the hash that a new run would record."""
        for _ in range(round(seconds * 4)):
            self._time.now += 0.25
            self.gov._engine.policies.poll()
        with self.gov.run() as run:
            return run.report.protocol_hash


@pytest.fixture
def _quick():
    """The real waits."""


@pytest.fixture
def watch(monkeypatch, closed):
    time = SimpleNamespace(now=0.0, monotonic=lambda: time.now)
    monkeypatch.setattr("governor.live_protocol.sources.time", time)
    monkeypatch.setattr("governor.live_protocol.watcher.POLL_SECONDS", 3600)
    FILE.write_text(FIRST)
    return lambda path=FILE: Watcher(closed(Governor(path, watch=True, store="memory://")), time)


def test_an_edit_reaches_a_wrapped_agent(closed):
    FILE.write_text(FIRST)
    agent = payer(gov := closed(Governor(FILE, watch=True)))
    assert payments(agent) == 1
    FILE.write_text(SECOND)
    arrived(gov, SECOND)
    assert payments(agent) == 2


def test_a_file_that_is_being_written_does_not_take_effect(watch):
    watcher = watch()
    for written in range(0, len(SECOND) - 1, 3):
        FILE.write_text(SECOND[:written])
        assert watcher.wait(2.5) == hash_of(FIRST), SECOND[:written]
    FILE.write_text(SECOND)
    assert watcher.wait(1.25) == hash_of(SECOND)


def test_a_key_can_be_removed(watch):
    watcher = watch()
    FILE.write_text(rules(1))
    assert watcher.wait(3.5) == hash_of(rules(1))


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "protocol.yaml: The file has no keys"),
        ("# only a comment\n", "protocol.yaml: The file has no keys"),
        (rules("lots"), "protocol.yaml:4: tools.pay.constraints.max_calls: `lots` is not a number"),
        (SECOND.replace("shop", "bank"), "protocol.yaml: task: It cannot change from `shop`"),
        (None, "protocol.yaml: No such file"),
    ],
)
def test_a_bad_file_is_refused_and_logged_once(watch, caplog, text, told):
    watcher = watch()
    FILE.unlink() if text is None else FILE.write_text(text)
    assert watcher.wait(60) == hash_of(FIRST)
    (message,) = logged(caplog)
    assert message.startswith(told)
    FILE.write_text(SECOND)
    assert watcher.wait(1.25) == hash_of(SECOND)


def test_a_save_by_renames_is_no_trouble(watch, caplog):
    watcher = watch()
    FILE.rename("protocol.yaml~")
    watcher.wait(0.25)
    Path("new").write_bytes(SECOND.replace("\n", "\r\n").encode("utf-16"))
    Path("new").rename(FILE)
    assert (watcher.wait(1.25), logged(caplog)) == (hash_of(SECOND), [])


def test_a_swapped_link_as_in_a_config_map(watch):
    def publish(folder, text):
        Path(folder).mkdir()
        Path(folder, FILE).write_text(text)
        Path("..data_tmp").symlink_to(folder)
        Path("..data_tmp").rename("..data")

    publish("..1", FIRST)
    Path("mounted.yaml").symlink_to(Path("..data", FILE))
    watcher = watch("mounted.yaml")
    publish("..2", SECOND)
    assert watcher.wait(1.25) == hash_of(SECOND)


def test_a_relative_path_outlasts_a_change_of_folder(watch, monkeypatch, tmp_path):
    watcher = watch()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    FILE.write_text(rules(9))
    (tmp_path / FILE).write_text(SECOND)
    assert watcher.wait(5) == hash_of(SECOND)


def test_a_plan_file_is_watched_too(watch):
    watcher, plan = watch(), Path("fallback.dot")
    FILE.write_text(FIRST + "planning: {macros: [{match: pay, plan: fallback.dot}]}\n")
    assert watcher.wait(5) == hash_of(FIRST)
    for operation in ("pay", "refund"):
        plan.write_text(f"digraph {{ a [label={operation}] }}")
        assert watcher.wait(1.25) == hash_of(FILE.read_text())


@pytest.mark.parametrize("protocol", [None, {"task": "shop"}])
def test_only_a_file_can_be_watched(protocol):
    with pytest.raises(ProtocolError, match="give the protocol as a path"):
        Governor(protocol, watch=True)


def test_a_worker_does_not_start_on_a_truncated_file():
    FILE.touch()
    with pytest.raises(ProtocolError, match="no keys"):
        Governor(FILE, watch=True)
