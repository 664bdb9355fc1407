"""The part of a run graph that lies upstream of a step, in an order where causes come before effects."""

from functools import cached_property

from governor.records import RunReport, Step


class Walk:
    def __init__(self, report: RunReport, asked: Step | None) -> None:
        """With no step asked about, it covers the whole run, branches that led nowhere included."""
        self.steps = {step.id: step for step in report.steps}
        self.asked = asked
        self.end = asked or self._last(report)
        self.order: list[Step] = []
        self._seen: set[str] = set()
        self._visit(self.end)
        self.reaches_end = set(self._seen)
        for step in () if asked else report.steps:
            if step.id not in self._seen:
                self._visit(step)
        self.troubled = [step for step in self.order if step.failures or step.deviations]

    def path_from(self, start: str) -> tuple[str, ...]:
        """The shortest way from a step to the end, by data where there is one."""
        ways: dict[str, tuple[int, int, str | None]] = {start: (0, 0, None)}
        at: str | None = start
        for step in self.order:
            for source in step.upstream:
                if source in ways and step.id != start:
                    led, hops, _ = ways[source]
                    way = led + (source in step.control), hops + 1, source
                    if step.id not in ways or way[:2] < ways[step.id][:2]:
                        ways[step.id], at = way, step.id
            if step is self.end and step.id in ways:
                break
        path: dict[str, None] = {}
        while at is not None and at not in path:  # a file that was edited by hand may have a cycle
            path[at] = None
            at = ways[at][2]
        return tuple(reversed(path))

    @cached_property
    def model_in(self) -> dict[str, Step]:
        """The last model call inside each step that has one."""
        return {step.parent: step for step in self.order if step.kind == "model" and step.parent}

    def _last(self, report: RunReport) -> Step:
        if report.stopped_by is not None and report.stopped_by.step in self.steps:
            return self.steps[report.stopped_by.step]
        outer = [step for step in report.steps if step.parent is None]
        if report.status == "failed":
            outer = [step for step in outer if step.status in ("failed", "refused")] or outer
        return (outer or report.steps)[-1]

    def _visit(self, start: Step) -> None:
        steps, seen = self.steps, self._seen
        seen.add(start.id)
        stack = [(start, iter(start.upstream))]
        while stack:
            for source in stack[-1][1]:
                if source not in seen and source in steps:
                    seen.add(source)
                    stack.append((steps[source], iter(steps[source].upstream)))
                    break
            else:
                self.order.append(stack.pop()[0])
