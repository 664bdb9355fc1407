"""What past runs show, gathered in one pass. It takes no more room for more runs."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from governor.budget.estimates import TEMPLATE
from governor.budget.prices import Prices, Usage
from governor.tuning.history.model import PastRun, PastStep
from governor.tuning.suggest.load_limits import CALLS_KEPT, Timed, loads
from governor.tuning.suggest.margins import Spread
from governor.tuning.suggest.schema_inference import Results, Shape, error_in

MOST_TOOLS = 200
MOST_NAMES = 40
THREADS_KEPT = 1000
DENSEST = 6
"""Bytes a token, at most. A prompt is held at a token a byte, and a file lacks the bytes of its tools."""


@dataclass
class ToolEvidence:
    """Each spread is over the runs that called the tool."""

    calls: Spread = field(default_factory=Spread)
    repeats: Spread = field(default_factory=Spread)
    slowest: Spread = field(default_factory=Spread)
    results: Results = field(default_factory=Results)
    after: set[str] | None = None
    """The tools that had succeeded before every call."""
    arguments: dict[str, Shape] = field(default_factory=dict)
    timed: deque[Timed] = field(default_factory=lambda: deque(maxlen=CALLS_KEPT))


class Evidence:
    def __init__(self) -> None:
        self.runs = 0
        self.passed_over: Counter[str] = Counter()
        """By status, the runs that did not complete."""
        self.tools: dict[str, ToolEvidence] = {}
        self.has_more_tools = False
        self.model_calls, self.busiest, self.seconds = Spread(), Spread(), Spread()
        self.tokens, self.usd, self.longest_reply = Spread(), Spread(), Spread()
        self.holds = Spread()
        """The model calls that a run pays for at their holds: those in flight, and those without usage."""
        self.largest_prompt = 0
        """In tokens, as it would be held."""
        self.largest_asked = 0
        """The `max_tokens` of a call that cannot be clamped, and so is held at that."""
        self.models: set[tuple[str | None, str]] = set()
        self.unpriced: str | None = None
        self.prices = Prices({})
        self._succeeded: dict[str, set[str]] = {}

    def add(self, run: PastRun) -> None:
        made = [step for step in run.steps if step.ran]
        calls = [step for step in made if step.kind == "tool" and self._has_room_for(step.name)]
        for step in calls:
            # Trouble under load shows most in the runs that it ruined.
            if step.started is not None and step.seconds is not None and step.status != "cancelled":
                failed = step.error is not None or error_in(step) is not None
                self.tools[step.name].timed.append(Timed(step.started, step.seconds, failed))
        self._add_order(run, calls)
        if not is_good(run):
            self.passed_over[run.status or ""] += 1
            return
        self.runs += 1
        self._add_tools(calls)
        if replies := [step for step in made if step.kind == "model"]:
            self._add_models(replies)
        waited = any(step.status == "interrupted" for step in run.steps)
        if run.summary is not None and run.summary.ended_at is not None and not waited:
            self.seconds.add(max((run.summary.ended_at - run.summary.started_at).total_seconds(), 0))

    def _has_room_for(self, name: str) -> bool:
        if name not in self.tools and len(self.tools) < MOST_TOOLS:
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
            tool.repeats.add(_most_repeats(steps))
            ended = (step for step in steps if step.status != "cancelled" and step.error != "TIMEOUT")
            if times := [step.seconds for step in ended if step.seconds is not None]:
                tool.slowest.add(max(times))
            for step in steps:
                tool.results.add(step, self.runs)
                for key, value in step.args.items() if isinstance(step.args, dict) else ():
                    if key not in tool.arguments and len(tool.arguments) < MOST_NAMES:
                        tool.arguments[key] = Shape()
                        tool.arguments[key].add([value])
        if by_name:
            self.busiest.add(max(map(len, by_name.values())))

    def _add_order(self, run: PastRun, calls: Sequence[PastStep]) -> None:
        earlier = self._succeeded.pop(run.thread, set()) if run.thread else set()
        successes: dict[str, PastStep] = {}
        seen: set[str] = set()
        for step in calls:
            if is_good(run) and step.name not in seen:
                seen.add(step.name)
                before = earlier | {name for name, first in successes.items() if _precedes(first, step)}
                tool = self.tools[step.name]
                tool.after = before - {step.name} if tool.after is None else tool.after & before
            if step.status == "ok" and error_in(step) is None:
                successes.setdefault(step.name, step)
        if run.thread:
            self._succeeded[run.thread] = earlier | successes.keys()
            if len(self._succeeded) > THREADS_KEPT:
                del self._succeeded[next(iter(self._succeeded))]

    def _add_models(self, replies: Sequence[PastStep]) -> None:
        self.model_calls.add(len(replies))
        usages: list[Usage] = []
        usd, unmetered = 0.0, 0
        for step in replies:
            metered, usage = step.stored.metered if step.stored else {}, step.usage
            size = max(DENSEST * usage.input if usage else 0, step.input_size or 0)
            self.largest_prompt = max(self.largest_prompt, int(metered.get("bound") or TEMPLATE + size))
            if not metered.get("clampable"):
                self.largest_asked = max(self.largest_asked, int(metered.get("max_tokens", 0)))
            if (price := self.prices.find(step.provider, step.name)) is None:
                self.unpriced = step.name
            elif len(self.models) < MOST_NAMES:
                self.models.add((step.provider, step.name))
            if usage is None:
                unmetered += not (metered.get("unbilled") or metered.get("free"))
            else:
                usages.append(usage)
                usd += max(price.cost(usage) / 1e9 if price else 0, float(step.usd or 0))
        timed = [
            Timed(step.started, step.seconds or 0, False) for step in replies if step.started is not None
        ]
        self.holds.add(max(loads(sorted(timed)), default=1) + unmetered)
        if usages:
            self.tokens.add(sum(usage.input + usage.output for usage in usages))
            self.longest_reply.add(max(usage.output for usage in usages))
            self.usd.add(usd)


def is_good(run: PastRun) -> bool:
    """A run that was stopped, failed or has not ended says nothing of what a good one needs."""
    return run.status in (None, "completed")


def _most_repeats(steps: Sequence[PastStep]) -> int:
    """The longest row of equal results for equal arguments."""
    rows: dict[str, tuple[str | None, int]] = {}
    most = 1
    for step in steps:
        if step.input_hash is not None and step.attempt == 1:
            outcome = step.output_hash or step.error
            last, count = rows.get(step.input_hash, (None, 0))
            rows[step.input_hash] = outcome, (count := count + 1 if outcome == last else 1)
            most = max(most, count)
    return most


def _precedes(first: PastStep, then: PastStep) -> bool:
    """Calls that one reply asks for run side by side."""
    if first.started is None or first.seconds is None or then.started is None:
        return first.place != then.place
    asked_together = first.stored and then.stored and first.stored.upstream == then.stored.upstream != ()
    return first.started + first.seconds <= then.started and not asked_together
