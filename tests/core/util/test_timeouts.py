import contextvars
import gc
import multiprocessing
import threading
import weakref

from governor.util import timeouts
from governor.util.timeouts import call_with_timeout


def test_calls_in_a_row_share_a_thread_and_each_has_its_callers_context():
    variable, seen = contextvars.ContextVar("variable"), []
    for number in range(20):
        variable.set(number)
        seen.append(call_with_timeout(lambda: (threading.current_thread(), variable.get()), 30))
    threads, numbers = zip(*seen, strict=True)
    assert (len(set(threads)), numbers) == (1, tuple(range(20)))


def test_a_call_that_has_timed_out_does_not_delay_the_next():
    released = threading.Event()
    assert call_with_timeout(released.wait, 0.01) is None
    assert call_with_timeout(lambda: "next", 30) == "next"
    released.set()


def test_an_idle_worker_ends_and_keeps_no_result_alive(monkeypatch):
    monkeypatch.setattr(timeouts, "IDLE_SECONDS", 0.01)
    worker, result = call_with_timeout(lambda: (threading.current_thread(), threading.Event()), 30)
    result = weakref.ref(result)
    worker.join(30)
    gc.collect()
    assert (worker.is_alive(), result()) == (False, None)


def test_a_forked_child_starts_workers_of_its_own():
    call_with_timeout(int, 30)
    fork = multiprocessing.get_context("fork")
    answer = fork.Value("i")
    child = fork.Process(target=lambda: setattr(answer, "value", call_with_timeout(lambda: 7, 10)))
    child.start()
    child.join()
    assert answer.value == 7
