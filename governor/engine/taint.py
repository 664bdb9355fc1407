"""Tracks whether the output of an untrusted step has reached a thread, and which steps brought it in.

Taint is kept with the run as well as with its threads, so that it also passes between the invocations of one run.
"""

from governor.adapter.calls import ModelCall
from governor.engine.attempt import Attempt
from governor.engine.invocation import Invocation
from governor.engine.state import TaintSource, ThreadState

MAX_NAMED = 5


def is_tainted(attempt: Attempt) -> bool:
    has_own_output = attempt.executed and attempt.policy.untrusted
    return has_own_output or any(_could_have_read(attempt, each) for each in _sources(attempt).values())


def add_output(attempt: Attempt) -> None:
    """The output of this untrusted step has reached its thread."""
    if "untrusted" in attempt.marks:
        return
    attempt.marks.append("untrusted")
    steps = filter(None, (attempt, attempt.replaces, *attempt.ancestors))
    batches = [batch for each in steps if (batch := each.call.batch()) is not None]
    _add(attempt, f"{attempt.run.id} {attempt.id}", attempt.call.name, attempt.id, batches)


def add_earlier_result(attempt: Attempt, tool: str | None) -> None:
    """A step was given a result that no step of its thread accounts for. Its tool may be unknown."""
    _add(attempt, f"earlier {tool}", tool, None, [])


def add_finished_step(invocation: Invocation, tool: str, run: str, step: str) -> None:
    """The stored output of an untrusted step is used again, as when a plan is resumed."""
    source = TaintSource(tool=tool, run=run, step=step, batches=[], at=0.0)
    invocation.thread.taint[f"{run} {step}"] = source


def share(attempt: Attempt) -> None:
    """If one of the step's threads or its run is tainted, taint the others."""
    states = _states(attempt)
    if clean := [each for each in states if not each.taint]:
        for key, source in list(_sources(attempt).items())[:1]:
            for state in clean:
                state.taint[key] = source


def is_outside_runs(attempt: Attempt) -> bool:
    """Whether it is in no graph, thread, plan or `gov.run()` block, any of which would keep its taint."""
    invocation, info = attempt.invocation, attempt.invocation.info
    return not (
        invocation.block or invocation.sandbox or info.thread or info.durable or attempt.call.namespace
    )


def pass_to_requests(attempt: Attempt, call: ModelCall) -> None:
    """A reply passes its taint to the tool calls that it requests."""
    if (found := call.requests_in(attempt.result)) is None:
        return
    requests = call.value(attempt.result).get("tool_calls", ())
    ids = set(found[1]) - {each["name"] for each in requests}
    calls = [(each["name"], each["args"]) for each in requests if "args" in each]
    attempt.run.engine.reply_taint.add(ids, calls, _sources(attempt))


def take_from_reply(attempt: Attempt) -> bool:
    """A tool call takes the taint of the reply that requested it. Returns false if its taint cannot be known."""
    call, replies = attempt.call, attempt.run.engine.reply_taint
    sources = replies.find(call.call_id, call.name, call.sent_args)
    for key, source in (sources or {}).items():
        attempt.invocation.thread.taint[key] = source
    return sources is not None or not replies.has_untrusted_output or is_tainted(attempt)


def explain(attempt: Attempt) -> str:
    """A sentence that names the steps which tainted this one."""
    found = [each for each in _sources(attempt).values() if _could_have_read(attempt, each)]
    found.sort(key=lambda each: each["at"])
    names = [describe_step(attempt, each["tool"], each["run"], each["step"]) for each in found]
    if len(names) > MAX_NAMED:
        names[1 : 2 - MAX_NAMED] = [f"{len(names) - MAX_NAMED + 1} more"]
    return f"Untrusted data came from {', '.join(names) or attempt.id}"


def describe_step(attempt: Attempt, tool: str | None, run: str, step: str | None) -> str:
    if step is None:
        return f"an earlier result of {tool or 'an unknown tool'}"
    return step if run == attempt.run.id else f"{step} of the run {run}"


def _add(attempt: Attempt, key: str, tool: str | None, step: str | None, batches: list[str]) -> None:
    source = TaintSource(tool=tool, run=attempt.run.id, step=step, batches=batches, at=attempt.timer.started)
    for state in _states(attempt):
        state.taint[key] = source


def _could_have_read(attempt: Attempt, source: TaintSource) -> bool:
    """The calls of one reply were all written before any of them ran."""
    return attempt.executed or not source["batches"] or attempt.call.batch() not in source["batches"]


def _sources(attempt: Attempt) -> dict[str, TaintSource]:
    sources: dict[str, TaintSource] = {}
    for state in _states(attempt):
        sources.update(state.taint)
    return sources


def _states(attempt: Attempt) -> list[ThreadState]:
    invocation, steps = attempt.invocation, (attempt, *attempt.ancestors)
    nested = (invocation.nested_threads.get(each.call.thread) for each in steps)
    return list(dict.fromkeys((invocation.thread, attempt.run.stored, *filter(None, nested))))
