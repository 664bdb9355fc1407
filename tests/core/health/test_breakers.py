import multiprocessing
from contextlib import contextmanager

import pytest

from governor import Governor
from tests.conftest import SyncDriver
from tests.core.health.builders import Service, answer, code, failures, offered
from tests.support.redis import wait_until

DOWN = "TOOL_UNAVAILABLE"


def protocol(reset_seconds=30, mode="enforce", **entry):
    breaker = {"failures": 2, "reset_seconds": reset_seconds}
    return {"mode": mode, "tools": {"search": {"circuit_breaker": breaker, **entry}}}


def governed(service, clock=None, store="memory://", **settings):
    gov = Governor(protocol(**settings), store=store, clock=clock)
    return gov, gov.wrap(service.tool())


def test_a_breaker_opens_refuses_tries_once_and_closes(drive, check, clock, store_url):
    service = Service(OSError())
    gov, search = governed(service, clock, store_url)
    assert [code(drive, search) for _ in range(3)] == ["OSError", "OSError", DOWN]
    assert (
        "2 failures in a row. Go on without it, or try it in 30 seconds"
        in answer(drive, search)["error_message"]
    )
    assert (offered(drive, gov, [search]), check(gov, [search])["search"].verdict) == ([], "unhealthy")
    clock.advance(30)
    assert offered(drive, gov, [search]) == ["search"]
    assert [code(drive, search) for _ in range(2)] == ["OSError", DOWN]
    clock.advance(30)
    service.error = None
    assert [code(drive, search) for _ in range(2)] == ["found", "found"]
    assert (service.calls, check(gov, [search])["search"].verdict) == (5, "ok")


def test_opening_and_closing_are_events_and_a_failed_trial_is_none(drive, clock):
    service, events = Service(OSError()), []
    gov, search = governed(service, clock)
    for name in ("circuit_opened", "circuit_closed"):
        gov.on(name, events.append)
    for service.error in (OSError(), OSError(), OSError(), None):
        code(drive, search)
        clock.advance(30)
    gov.close()
    assert [(each.kind, str(each)) for each in events] == [
        ("tool", "the circuit breaker of search has opened after 2 failures in a row"),
        ("tool", "the circuit breaker of search has closed"),
    ]


def test_a_success_starts_the_count_again(drive):
    service = Service()
    _, search = governed(service)
    for service.error in (OSError(), None, OSError(), None):
        assert code(drive, search) != DOWN


class NotFound(Exception):
    status_code = 404


def test_refusals_and_bad_arguments_do_not_count(drive):
    service = Service(NotFound())
    _, search = governed(service)
    assert {code(drive, search, query=1) for _ in range(3)} == {"TOOL_CALL_INVALID"}
    assert {code(drive, search) for _ in range(3)} == {"NotFound"}


@pytest.mark.parametrize(
    "entry", [{"error_when": "text == 'found'"}, {"spec": {"output": {"type": "array"}}}]
)
def test_a_bad_result_counts(drive, entry):
    _, search = governed(Service(), **entry)
    assert [code(drive, search) == DOWN for _ in range(3)] == [False, False, True]


def test_a_trial_that_is_refused_leaves_the_trial_to_the_next_call(drive, clock):
    service = Service(OSError())
    _, search = governed(service, clock)
    code(drive, search), code(drive, search)
    clock.advance(30)
    service.error = None
    assert [code(drive, search, query=1), code(drive, search)] == ["TOOL_CALL_INVALID", "found"]


def test_a_call_from_before_the_breaker_opened_does_not_close_it(drive):
    slow = Service()
    gov, search = governed(slow)
    failing = gov.wrap(Service(OSError()).tool())
    slow.during = lambda: [code(SyncDriver(), failing) for _ in range(2)]
    assert [code(drive, search), code(drive, search)] == ["found", DOWN]


def test_a_retry_waits_for_the_trial(drive, clock):
    service = Service(OSError())
    _, search = governed(service, clock, on_failure=[{"code": DOWN, "retry_policy": {"max_attempts": 2}}])
    code(drive, search), code(drive, search)
    service.error = None
    assert (code(drive, search), clock.slept) == ("found", [pytest.approx(30)])


def test_in_shadow_mode_an_open_breaker_is_only_recorded(drive):
    gov, search = governed(Service(), mode="shadow", error_when="text == 'found'")
    assert ({code(drive, search) for _ in range(3)}, offered(drive, gov, [search])) == ({"found"}, ["search"])
    assert [each.shadow for each in failures(gov, DOWN)] == [True]


@pytest.mark.parametrize(("choice", "calls"), [("deny", 0), ("allow", 1)])
def test_a_breaker_needs_the_store(drive, tmp_path, choice, calls):
    (tmp_path / "bad.db").write_text("This is no database." * 100)
    service = Service()
    gov = Governor({**protocol(), "budget": {"on_store_error": choice}}, store=f"sqlite:///{tmp_path}/bad.db")
    assert (code(drive, gov.wrap(service.tool())), service.calls) == (
        "found" if calls else "RunStopped",
        calls,
    )


# Across processes

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["governor_langchain.wrap.dispatch", "tests.core.health.builders"])
across_processes = pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)


def caller(store, lease, start, said, finish):
    """Makes one call, which lasts until `finish` has a message."""
    service = Service()
    service.during = lambda: (said.put("running"), finish.get())
    gov, search = governed(service, store=store)
    gov._engine.leases.seconds = lease
    start.wait()
    said.put(code(SyncDriver(), search))


@contextmanager
def racing_for_the_trial(store, count, lease=30):
    _, search = governed(Service(OSError()), store=store, reset_seconds=0.01)
    code(SyncDriver(), search), code(SyncDriver(), search)
    start, said, finish = PROCESSES.Barrier(count), PROCESSES.Queue(), PROCESSES.Queue()
    callers = [
        PROCESSES.Process(target=caller, args=(store, lease, start, said, finish)) for _ in range(count)
    ]
    try:
        for each in callers:
            each.start()
        yield callers, lambda: said.get(timeout=120), finish
    finally:
        for each in callers:
            each.kill()
            each.join()


@across_processes
@pytest.mark.slow
def test_exactly_one_process_makes_the_trial_call(store_url):
    with racing_for_the_trial(store_url, 4) as (_, heard, finish):
        assert sorted(heard() for _ in range(4)) == [DOWN, DOWN, DOWN, "running"]
        finish.put(True)
        assert heard() == "found"
    _, search = governed(Service(OSError()), store=store_url)
    assert [code(SyncDriver(), search) for _ in range(3)] == ["OSError", "OSError", DOWN]


@across_processes
@pytest.mark.slow
def test_a_trial_whose_process_dies_does_not_block_for_ever(store_url):
    _, search = governed(Service(), store=store_url)
    with racing_for_the_trial(store_url, 1, lease=2) as (_, heard, _):
        assert heard() == "running"
        assert "another call is trying it" in answer(SyncDriver(), search)["error_message"]
    wait_until(lambda: code(SyncDriver(), search) == "found", "the next trial")
