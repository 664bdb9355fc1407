"""Aggregates past runs in one pass, in bounded memory."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from governor.adapter.mcp import HINTS
from governor.budget.estimates import CHAT_TEMPLATE_TOKENS
from governor.budget.prices import PriceTable, Usage
from governor.errors import GovernorError
from governor.tuning.history.model import PastRun, PastStep
from governor.tuning.suggest.load_limits import MAX_TIMED_CALLS, TimedCall, load_levels
from governor.tuning.suggest.margins import Distribution
from governor.tuning.suggest.schema_inference import InferredSchema, ResultStats, error_signature

MAX_TOOLS = 200
MAX_NAMES = 40
MAX_THREADS = 1000
MAX_BYTES_PER_TOKEN = 6
"""Estimates a prompt's size from its usage, since a file lacks the tool definitions. A hold is a token a byte."""


@dataclass
class ToolEvidence:
    """Statistics of one tool. Each distribution is over the runs that called it."""

    calls: Distribution = field(default_factory=Distribution)
    repeats: Distribution = field(default_factory=Distribution)
    slowest: Distribution = field(default_factory=Distribution)
    results: ResultStats = field(default_factory=ResultStats)
    after: set[str] | None = None
    """The tools that succeeded before every call of this one."""
    arguments: dict[str, InferredSchema] = field(default_factory=dict)
    timed_calls: deque[TimedCall] = field(default_factory=lambda: deque(maxlen=MAX_TIMED_CALLS))
    hints: set[str] = field(default_factory=set)
    """Those that its MCP server gave as true at its latest call."""


class Evidence:
    """Statistics of one task's runs. Raises `GovernorError` if stored runs have different tasks."""

    def __init__(self, runs: Iterable[PastRun]) -> None:
        self.task: str | None = None
        self.runs = 0
        self.skipped: Counter[str] = Counter()
        """The runs that did not complete, by status."""
        self.tools: dict[str, ToolEvidence] = {}
        self.has_more_tools = False
        self.model_calls, self.busiest_tool_calls = Distribution(), Distribution()
        self.seconds = Distribution()
        self.tokens, self.usd, self.longest_reply = Distribution(), Distribution(), Distribution()
        self.holds = Distribution()
        """The model calls for which a run needs a hold at once: those in flight, and those without usage."""
        self.largest_prompt = 0
        """In tokens, as its hold would count them."""
        self.largest_unclampable = 0
        """The largest `max_tokens` of a call that cannot be clamped, and so is held in full."""
        self.models: set[tuple[str | None, str]] = set()
        self.unpriced_model: str | None = None
        self.prices = PriceTable({})
        self._succeeded: dict[str, set[str]] = {}
        for run in runs:
            self._add(run)

    def _add(self, run: PastRun) -> None:
        if run.summary is not None:
            if self.task not in (None, run.summary.task):
                names = " and ".join(map(repr, sorted([self.task or "", run.summary.task])))
                raise GovernorError(f"The store has several tasks, such as {names}. Choose one with --task.")
            self.task = run.summary.task
        executed = [step for step in run.steps if step.ran]
        calls = [step for step in executed if step.kind == "tool" and self._track_tool(step.name)]
        for step in calls:
            self.tools[step.name].hints = HINTS.keys() & step.metered.keys()
            # Include runs that did not complete: failures under load show up there.
            if step.started is not None and step.seconds is not None and step.status != "cancelled":
                failed = step.error is not None or error_signature(step) is not None
                self.tools[step.name].timed_calls.append(TimedCall(step.started, step.seconds, failed))
        self._add_order(run, calls)
        if not is_completed(run):
            self.skipped[run.status or ""] += 1
            return
        self.runs += 1
        self._add_tools(calls)
        if replies := [step for step in executed if step.kind == "model"]:
            self._add_models(replies)
        waited = any(step.status == "interrupted" for step in run.steps)
        if run.summary is not None and run.summary.ended_at is not None and not waited:
            self.seconds.add(max((run.summary.ended_at - run.summary.started_at).total_seconds(), 0))

    def _track_tool(self, name: str) -> bool:
        if name not in self.tools and len(self.tools) < MAX_TOOLS:
            self.tools[name] = ToolEvidence()
        self.has_more_tools |= name not in self.tools
        return name in self.tools

    def _add_tools(self, calls: Sequence[PastStep]) -> None:
        by_name: dict[str, list[PastStep]] = {}
        for step in calls:
            by_name.setdefault(step.name, []).append(step)
        for name, steps in by_name.items():
            tool = self.tools[name]
            tool.calls.add(len(steps))
            tool.repeats.add(_longest_repeat(steps))
            ended = (step for step in steps if step.status != "cancelled" and step.error != "TIMEOUT")
            if times := [step.seconds for step in ended if step.seconds is not None]:
                tool.slowest.add(max(times))
            for step in steps:
                tool.results.add(step, self.runs)
                for key, value in step.args.items() if isinstance(step.args, dict) else ():
                    if key not in tool.arguments and len(tool.arguments) < MAX_NAMES:
                        tool.arguments[key] = InferredSchema()
                        tool.arguments[key].add([value])
        if by_name:
            self.busiest_tool_calls.add(max(map(len, by_name.values())))

    def _add_order(self, run: PastRun, calls: Sequence[PastStep]) -> None:
        earlier = self._succeeded.pop(run.thread, set()) if run.thread else set()
        successes: dict[str, PastStep] = {}
        first_calls = {step.name: step for step in reversed(calls)}
        for step in calls:
            if is_completed(run) and step is first_calls[step.name]:
                before = earlier | {name for name, first in successes.items() if _precedes(first, step)}
                tool = self.tools[step.name]
                tool.after = before - {step.name} if tool.after is None else tool.after & before
            if step.status == "ok" and error_signature(step) is None:
                successes.setdefault(step.name, step)
        if run.thread:
            self._succeeded[run.thread] = earlier | successes.keys()
            if len(self._succeeded) > MAX_THREADS:
                del self._succeeded[next(iter(self._succeeded))]

    def _add_models(self, replies: Sequence[PastStep]) -> None:
        self.model_calls.add(len(replies))
        usages: list[Usage] = []
        usd, unmetered = 0.0, 0
        for step in replies:
            metered, usage = step.metered, step.usage
            size = max(MAX_BYTES_PER_TOKEN * usage.input if usage else 0, step.input_size or 0)
            bound = int(metered.get("bound") or CHAT_TEMPLATE_TOKENS + size)
            self.largest_prompt = max(self.largest_prompt, bound)
            if not metered.get("clampable"):
                self.largest_unclampable = max(self.largest_unclampable, int(metered.get("max_tokens", 0)))
            if (price := self.prices.find(step.provider, step.name)) is None:
                self.unpriced_model = step.name
            elif len(self.models) < MAX_NAMES:
                self.models.add((step.provider, step.name))
            if usage is None:
                unmetered += not step.is_free
            else:
                usages.append(usage)
                usd += max(price.cost(usage) / 1e9 if price else 0, float(step.usd or 0))
        started = [TimedCall(s.started, s.seconds or 0, False) for s in replies if s.started is not None]
        self.holds.add(max(load_levels(sorted(started)), default=1) + unmetered)
        if usages:
            self.tokens.add(sum(usage.input + usage.output for usage in usages))
            self.longest_reply.add(max(usage.output for usage in usages))
            self.usd.add(usd)


def is_completed(run: PastRun) -> bool:
    """Only completed runs show what a good run needs. A conversation has no status, and counts as one."""
    return run.status in (None, "completed")


def _longest_repeat(steps: Sequence[PastStep]) -> int:
    """The longest streak of equal results for equal arguments."""
    streaks: dict[str, tuple[str | None, int]] = {}
    longest = 1
    for step in steps:
        if step.input_hash is not None and step.attempt == 1:
            outcome = step.output_hash or step.error
            last, count = streaks.get(step.input_hash, (None, 0))
            streaks[step.input_hash] = outcome, (count := count + 1 if outcome == last else 1)
            longest = max(longest, count)
    return longest


def _precedes(first: PastStep, second: PastStep) -> bool:
    """Whether `first` ended before `second` began. The calls of one reply count as concurrent."""
    if first.started is None or first.seconds is None or second.started is None:
        return first.place != second.place
    same_reply = first.stored and second.stored and first.stored.upstream == second.stored.upstream != ()
    return first.ended <= second.started and not same_reply
