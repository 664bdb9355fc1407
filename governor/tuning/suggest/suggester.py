"""Builds a protocol from the evidence. A false refusal is worse than a missing rule, so it omits uncertain ones."""

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal

from governor.protocol.scalars import MAX_AMOUNT
from governor.tuning.history.model import PastRun
from governor.tuning.suggest.draft import Draft, SuggestedValue, tool_pattern
from governor.tuning.suggest.evidence import MAX_TOOLS, Evidence, ToolEvidence
from governor.tuning.suggest.load_limits import RATE_UNITS, find_load_limit
from governor.tuning.suggest.margins import MIN_SAMPLES, Distribution, round_up
from governor.tuning.suggest.schema_inference import OutputContracts
from governor.util.formatting import format_duration, format_usd, pluralize

DEFAULT_MAX_REPEATS = 3
"""A call, a retry and a final check are not a loop."""
MIN_CALL_TIMEOUT, MIN_RUN_TIMEOUT = 10, 60
"""In seconds. A busy machine or a cold start can add this much to work that is usually instant."""
MIN_OUTPUT_TOKENS = 4096
MAX_TOOL_NAME_LENGTH = 128

Suggestions = Iterator[SuggestedValue | str]
"""Values, and notes on what is left out."""


def suggest(runs: Iterable[PastRun], task: str | None = None) -> Draft:
    """A draft protocol that fits `runs`."""
    return build_draft(Evidence(runs), task)


def build_draft(evidence: Evidence, task: str | None) -> Draft:
    others = ", ".join(f"{number:,} {status}" for status, number in evidence.skipped.most_common())
    heading = [
        f"Suggested from {pluralize(evidence.runs, 'run')}{f', skipping {others}' if others else ''}. "
        "Limits are above the largest value seen, with a wider margin for fewer runs.",
        "Try it on other runs with `governor audit`, then with `mode: shadow`.",
    ]
    values = [SuggestedValue(("version",), "1.0")]
    if task:
        values.append(SuggestedValue(("task",), task))
    load_limits = [each for name, tool in _sorted_tools(evidence) for each in _load_limits(name, tool)]
    found: list[SuggestedValue | str] = [f"All limits and contracts: they need {MIN_SAMPLES} completed runs."]
    if evidence.runs >= MIN_SAMPLES:
        execution = _execution_limits(evidence, has_load_limits=bool(load_limits))
        found = [*execution, *_budget_limits(evidence), *_tool_rules(evidence)]
    hinted = [each for name, tool in _sorted_tools(evidence) for each in _from_hints(name, tool)]
    values += [each for each in (*found, *load_limits, *hinted) if isinstance(each, SuggestedValue)]
    return Draft(heading, values, left_out=[each for each in found if isinstance(each, str)])


def _sorted_tools(evidence: Evidence) -> list[tuple[str, ToolEvidence]]:
    return sorted(item for item in evidence.tools.items() if len(item[0]) <= MAX_TOOL_NAME_LENGTH)


def _describe(values: Distribution, what: str, formatter: Callable[[float], str] = "{:,.0f}".format) -> str:
    outliers = f", ignoring {pluralize(values.outliers, 'outlier')}" if values.outliers else ""
    median, maximum = formatter(values.median), formatter(values.maximum)
    return f"{what} in {pluralize(values.runs, 'run')}: median {median}, max {maximum}{outliers}."


def _timeout(values: Distribution, minimum: int) -> int:
    """Durations have a longer tail than counts, so the safety factor is squared."""
    return int(round_up(max(values.maximum * values.safety_factor**2, minimum)))


def _execution_limits(evidence: Evidence, *, has_load_limits: bool) -> Suggestions:
    if (calls := evidence.model_calls).has_enough:
        yield SuggestedValue(("execution", "max_steps"), calls.count_limit, _describe(calls, "Model calls"))
    else:
        yield f"execution.max_steps: fewer than {MIN_SAMPLES} runs call a model."
    if has_load_limits:
        yield "execution.timeout_seconds: the suggested load limits will make runs take longer than these did."
    elif (times := evidence.seconds).has_enough:
        text = _describe(times, "Time", format_duration)
        yield SuggestedValue(("execution", "timeout_seconds"), _timeout(times, MIN_RUN_TIMEOUT), text)
    elif not any(tool.timed_calls for tool in evidence.tools.values()):
        yield "Timeouts, rates and concurrency: they need the times of stored runs."


def _budget_limits(evidence: Evidence) -> Suggestions:
    """Each call resends the conversation, so cost is quadratic in its length. The safety factor is squared too."""
    tokens, usd, replies = evidence.tokens, evidence.usd, evidence.longest_reply
    if not tokens.has_enough:
        yield f"budget: fewer than {MIN_SAMPLES} runs say how many tokens they used."
        return
    longest = max(int(round_up(replies.maximum * replies.safety_factor**2)), MIN_OUTPUT_TOKENS)
    prompt, reply = evidence.largest_prompt, max(longest, evidence.largest_unclampable)
    holds = evidence.holds.count_limit
    hold_note = f"It includes {{}} to hold the largest call {holds:,} times."
    if evidence.unpriced_model is not None:
        yield f"budget.total: no price is known for {evidence.unpriced_model}. Add one under budget.prices."
    else:
        prices = filter(None, (evidence.prices.find(*model) for model in evidence.models))
        worst = (price.upper_bound(prompt) for price in prices)
        hold = holds * max(fixed / 1e9 + each * reply / 1e12 for fixed, each in worst)
        total = min(round_up(max(usd.maximum * usd.safety_factor**2 + hold, 0.01)), Decimal(MAX_AMOUNT))
        text = f"{_describe(usd, 'Cost', _money)} {hold_note.format(_money(hold))}"
        yield SuggestedValue(("budget", "total"), total, text)
    held = holds * (prompt + reply)
    max_tokens = int(round_up(min(tokens.maximum * tokens.safety_factor**2 + held, 1e14)))
    text = f"{_describe(tokens, 'Tokens')} {hold_note.format(f'{held:,}')}"
    yield SuggestedValue(("budget", "max_tokens"), max_tokens, text)
    text = f"{_describe(replies, 'The longest reply')} It also bounds what each call holds."
    longest = min(longest, max_tokens)
    yield SuggestedValue(("budget", "allocations", "llm", "max_output_tokens"), longest, text)


def _money(usd: float) -> str:
    return format_usd(Decimal(f"{usd:.3g}"))


def _tool_rules(evidence: Evidence) -> Suggestions:
    busiest_tool_calls = evidence.busiest_tool_calls
    used = {name: tool for name, tool in _sorted_tools(evidence) if tool.calls.runs}
    if not busiest_tool_calls.has_enough:
        yield f"Limits and contracts for tools: fewer than {MIN_SAMPLES} runs call one."
        return
    if evidence.has_more_tools:
        yield f"The tools after the first {MAX_TOOLS}."
    path = ("tools", "*", "constraints")
    text = _describe(busiest_tool_calls, "Calls to a run's busiest tool")
    yield SuggestedValue((*path, "max_calls"), busiest_tool_calls.count_limit, text)
    repeating = sum(_max_repeats(tool) > DEFAULT_MAX_REPEATS for tool in used.values())
    subject = f"Apart from {pluralize(repeating, 'tool')} below, no" if repeating else "No"
    text = f"{subject} tool repeated a result for the same arguments in {pluralize(busiest_tool_calls.runs, 'run')}."
    yield SuggestedValue((*path, "max_repeats"), DEFAULT_MAX_REPEATS, text)
    outputs = OutputContracts({name: tool.results for name, tool in used.items()})
    yield from outputs.for_all_tools()
    for name, tool in used.items():
        yield from _constraints(("tools", tool_pattern(name), "constraints"), tool)
        yield from outputs.for_tool(name)
    if seldom := [name for name, tool in used.items() if not tool.calls.has_enough]:
        yield f"Limits of their own for tools that fewer than {MIN_SAMPLES} runs call: {', '.join(seldom)}."
    yield from outputs.omissions()


def _max_repeats(tool: ToolEvidence) -> int:
    if tool.repeats.maximum < 2:
        return DEFAULT_MAX_REPEATS
    limit = tool.repeats.count_limit if tool.repeats.has_enough else int(tool.repeats.maximum * 4)
    return max(limit, DEFAULT_MAX_REPEATS + 1)


def _constraints(path: tuple[str, ...], tool: ToolEvidence) -> Suggestions:
    if tool.calls.has_enough:
        yield SuggestedValue((*path, "max_calls"), tool.calls.count_limit, _describe(tool.calls, "Calls"))
    if (repeats := _max_repeats(tool)) > DEFAULT_MAX_REPEATS:
        text = _describe(tool.repeats, "Equal results for equal arguments")
        yield SuggestedValue((*path, "max_repeats"), repeats, text)
    if (slowest := tool.slowest).has_enough:
        text = _describe(slowest, "The slowest call", format_duration)
        yield SuggestedValue((*path, "timeout_seconds"), _timeout(slowest, MIN_CALL_TIMEOUT), text)
    after = sorted(name for name in tool.after or () if tool_pattern(name) == name)
    if after and tool.calls.has_enough:
        text = f"This order held in all {pluralize(tool.calls.runs, 'run')}. Turn it on if it is a rule, not a habit."
        yield SuggestedValue((*path, "after"), after, text, live=False)


def _from_hints(name: str, tool: ToolEvidence) -> Iterator[SuggestedValue]:
    """All are commented out: a server's word neither loosens a rule nor makes a run wait for a person."""
    entry = ("tools", tool_pattern(name))
    trust = "Its server gives {}. Turn this on if you trust that: it lets a call be repeated."
    if "readOnlyHint" in tool.hints and "destructiveHint" not in tool.hints:
        yield SuggestedValue((*entry, "read_only"), True, trust.format("readOnlyHint"), live=False)
    elif "idempotentHint" in tool.hints:
        yield SuggestedValue((*entry, "idempotent"), True, trust.format("idempotentHint"), live=False)
    if "destructiveHint" in tool.hints:
        text = "Its server gives destructiveHint. Turn this on to have a person approve each call."
        yield SuggestedValue((*entry, "constraints", "approval"), True, text, live=False)


def _load_limits(name: str, tool: ToolEvidence) -> Iterator[SuggestedValue]:
    if (limit := find_load_limit(tool.timed_calls)) is None:
        return
    path = ("tools", tool_pattern(name), "constraints")
    (bad, above), (few, within) = limit.above, limit.within
    unit = RATE_UNITS.get(limit.period)
    text = (
        f"Above {pluralize(limit.level, 'call')} {f'a {unit}' if unit else 'at once'}, "
        f"{bad:,} of {above:,} {limit.symptom}. Up to that, {few:,} of {within:,}."
    )
    if unit:
        yield SuggestedValue((*path, "rate_limit"), f"{limit.level}/{unit}", text)
    else:
        yield SuggestedValue((*path, "max_concurrent"), limit.level, text)
