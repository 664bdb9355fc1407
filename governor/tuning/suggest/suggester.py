"""From the evidence to a protocol. A false refusal costs more than a missing rule, so what is unsure is left out."""

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal

from governor.protocol.scalars import MAX_AMOUNT
from governor.tuning.history.model import PastRun
from governor.tuning.suggest.draft import Draft, Value, pattern_for
from governor.tuning.suggest.evidence import MOST_TOOLS, Evidence, ToolEvidence
from governor.tuning.suggest.load_limits import strain_in
from governor.tuning.suggest.margins import FEWEST, Spread, rounded_up
from governor.tuning.suggest.output_contracts import Outputs
from governor.util.formatting import count, duration, money

REPEATS = 3
"""A call, another try at it, and a last look are no loop."""
SHORTEST_CALL, SHORTEST_RUN = 10, 60
"""Seconds. A busy machine or a cold start can add this much to work that is usually instant."""
SHORTEST_REPLY = 4096
LONGEST_NAME = 128

Found = Iterator[Value | str]
"""Values, and notes on what is left out."""


def gathered(runs: Iterable[PastRun]) -> Evidence:
    evidence = Evidence()
    for run in runs:
        evidence.add(run)
    return evidence


def suggest(runs: Iterable[PastRun], task: str | None = None) -> Draft:
    return draft_of(gathered(runs), task)


def draft_of(evidence: Evidence, task: str | None) -> Draft:
    others = ", ".join(f"{number:,} {status}" for status, number in evidence.passed_over.most_common())
    heading = [
        f"Suggested from {count(evidence.runs, 'run')}{f', passing over {others}' if others else ''}. "
        "Limits lie above the most that was seen, and further above for fewer runs.",
        "Try it on other runs with `governor audit`, then with `mode: shadow`.",
    ]
    draft = Draft(heading, [Value(("version",), "1.0"), *([Value(("task",), task)] if task else ())])
    pacing = [each for name, tool in _tools(evidence) for each in _pace(name, tool)]
    found: list[Value | str] = [f"All limits and contracts: they take {FEWEST} completed runs."]
    if evidence.runs >= FEWEST:
        found = [*_execution(evidence, paced=bool(pacing)), *_budget(evidence), *_tool_rules(evidence)]
    for each in (*found, *pacing):
        if isinstance(each, Value):
            draft.values.append(each)
        else:
            draft.left_out.append(each)
    return draft


def _tools(evidence: Evidence) -> list[tuple[str, ToolEvidence]]:
    return [(name, tool) for name, tool in sorted(evidence.tools.items()) if len(name) <= LONGEST_NAME]


def _seen(spread: Spread, what: str, shown: Callable[[float], str] = "{:,.0f}".format) -> str:
    runaways = f", but for {count(spread.runaways, 'runaway')}" if spread.runaways else ""
    return (
        f"{what} in {count(spread.runs, 'run')}: "
        f"median {shown(spread.median)}, most {shown(spread.most)}{runaways}."
    )


def _timeout(spread: Spread, shortest: int) -> int:
    """Times have a longer tail than counts, so they get the factor twice."""
    return int(rounded_up(max(spread.most * spread.factor**2, shortest)))


def _execution(evidence: Evidence, *, paced: bool) -> Found:
    if (calls := evidence.model_calls).enough:
        yield Value(("execution", "max_steps"), calls.count_limit, _seen(calls, "Model calls"))
    else:
        yield f"execution.max_steps: fewer than {FEWEST} runs call a model."
    if paced:
        yield "execution.timeout_seconds: runs will now wait for their turns, and so take longer than these."
    elif (times := evidence.seconds).enough:
        yield Value(
            ("execution", "timeout_seconds"), _timeout(times, SHORTEST_RUN), _seen(times, "Time", duration)
        )
    elif not any(tool.timed for tool in evidence.tools.values()):
        yield "Timeouts, rates and concurrency: they take the times of stored runs."


def _budget(evidence: Evidence) -> Found:
    """Each call sends the conversation again, so cost grows with the square of its length, and headroom too."""
    tokens, usd, replies = evidence.tokens, evidence.usd, evidence.longest_reply
    if not tokens.enough:
        yield f"budget: fewer than {FEWEST} runs say how many tokens they used."
        return
    longest = max(int(rounded_up(replies.most * replies.factor**2)), SHORTEST_REPLY)
    prompt, reply = evidence.largest_prompt, max(longest, evidence.largest_asked)
    holds = evidence.holds.count_limit
    room = f"It includes {{}} to hold the largest call {holds:,} times."
    if evidence.unpriced is not None:
        yield f"budget.total: no price is known for {evidence.unpriced}. Add one under budget.prices."
    else:
        prices = filter(None, (evidence.prices.find(*model) for model in evidence.models))
        worst = (price.worst(prompt) for price in prices)
        hold = holds * max(fixed / 1e9 + each * reply / 1e12 for fixed, each in worst)
        total = min(rounded_up(max(usd.most * usd.factor**2 + hold, 0.01)), Decimal(MAX_AMOUNT))
        yield Value(("budget", "total"), total, f"{_seen(usd, 'Cost', _money)} {room.format(_money(hold))}")
    held = holds * (prompt + reply)
    most = int(rounded_up(min(tokens.most * tokens.factor**2 + held, 1e14)))
    yield Value(("budget", "max_tokens"), most, f"{_seen(tokens, 'Tokens')} {room.format(f'{held:,}')}")
    yield Value(
        ("budget", "allocations", "llm", "max_output_tokens"),
        min(longest, most),
        f"{_seen(replies, 'The longest reply')} It also bounds what each call holds.",
    )


def _money(usd: float) -> str:
    return money(Decimal(f"{usd:.3g}"))


def _tool_rules(evidence: Evidence) -> Found:
    busiest, tools = evidence.busiest, _tools(evidence)
    if not busiest.enough:
        yield f"Limits and contracts for tools: fewer than {FEWEST} runs call one."
        return
    if evidence.has_more_tools:
        yield f"The tools after the first {MOST_TOOLS}."
    common = ("tools", "*", "constraints")
    yield Value((*common, "max_calls"), busiest.count_limit, _seen(busiest, "Calls to a run's busiest tool"))
    repeating = sum(_repeats(tool) > REPEATS for _, tool in tools if tool.calls.runs)
    but = f"Apart from {count(repeating, 'tool')} below, no" if repeating else "No"
    words = f"{but} tool gave the same result for the same arguments twice in {count(busiest.runs, 'run')}."
    yield Value((*common, "max_repeats"), REPEATS, words)
    used = {name: tool for name, tool in tools if tool.calls.runs}
    outputs = Outputs({name: tool.results for name, tool in used.items()})
    yield from outputs.common()
    for name, tool in used.items():
        yield from _constraints(("tools", pattern_for(name), "constraints"), tool)
        yield from outputs.of(name)
    if seldom := [name for name, tool in used.items() if not tool.calls.enough]:
        yield f"Limits of their own for tools that fewer than {FEWEST} runs call: {', '.join(seldom)}."
    yield from outputs.gaps()


def _repeats(tool: ToolEvidence) -> int:
    if tool.repeats.most < 2:
        return REPEATS
    return max(tool.repeats.count_limit if tool.repeats.enough else int(tool.repeats.most * 4), REPEATS + 1)


def _constraints(path: tuple[str, ...], tool: ToolEvidence) -> Found:
    if tool.calls.enough:
        yield Value((*path, "max_calls"), tool.calls.count_limit, _seen(tool.calls, "Calls"))
    if (repeats := _repeats(tool)) > REPEATS:
        yield Value((*path, "max_repeats"), repeats, _seen(tool.repeats, "Equal results for equal arguments"))
    if (slowest := tool.slowest).enough:
        words = _seen(slowest, "The slowest call", duration)
        yield Value((*path, "timeout_seconds"), _timeout(slowest, SHORTEST_CALL), words)
    after = sorted(name for name in tool.after or () if pattern_for(name) == name)
    if after and tool.calls.enough:
        words = f"This order held in all {count(tool.calls.runs, 'run')}. Turn it on if it is a rule, not a habit."
        yield Value((*path, "after"), after, words, live=False)


def _pace(name: str, tool: ToolEvidence) -> Iterator[Value]:
    if (strain := strain_in(tool.timed)) is None:
        return
    path = ("tools", pattern_for(name), "constraints")
    (bad, above), (few, within) = strain.above, strain.within
    unit = {None: None, 1: "second", 60: "minute"}[strain.period]
    words = (
        f"Above {count(strain.level, 'call')} {f'a {unit}' if unit else 'at once'}, "
        f"{bad:,} of {above:,} {strain.symptom}. Up to that, {few:,} of {within:,}."
    )
    if unit:
        yield Value((*path, "rate_limit"), f"{strain.level}/{unit}", words)
    else:
        yield Value((*path, "max_concurrent"), strain.level, words)
