"""The part of a run graph that is upstream of a step."""

from collections.abc import Iterator

from governor.records import RunReport, Step
from governor.util.threads import cached_property


class UpstreamGraph:
    """The steps upstream of `target` in topological `order`. With no target, all the run's steps."""

    def __init__(self, report: RunReport, target: Step | None) -> None:
        self.steps = {step.id: step for step in report.steps}
        self.target = target
        self.end = target or self._final_step(report)
        self.order: list[Step] = []
        self._seen: set[str] = set()
        self._visit(self.end)
        self.upstream_of_end = set(self._seen)
        for step in () if target else report.steps:
            if step.id not in self._seen:
                self._visit(step)
        self.flagged = [step for step in self.order if step.failures or step.deviations]

    def path_from(self, start: str) -> tuple[str, ...]:
        """The shortest path from a step to the end, preferring data edges to control edges."""
        routes: dict[str, tuple[int, int, str | None]] = {start: (0, 0, None)}
        at: str | None = start
        for step in self.order:
            for source in step.upstream:
                if source in routes and step.id != start:
                    control_edges, hops, _ = routes[source]
                    route = control_edges + (source in step.control), hops + 1, source
                    if step.id not in routes or route[:2] < routes[step.id][:2]:
                        routes[step.id], at = route, step.id
            if step is self.end and step.id in routes:
                break
        path: dict[str, None] = {}
        while at is not None and at not in path:  # An edited file may have a cycle.
            path[at] = None
            at = routes[at][2]
        return tuple(reversed(path))

    def data_sources(self, step: Step) -> Iterator[str]:
        """The steps whose data `step` may have read. Calls in one node have no data edges, so siblings count."""
        for source in step.upstream:
            is_sibling = source in self.steps and self.steps[source].parent == step.parent
            if (is_sibling and step.kind != "node") or source not in step.control:
                yield source

    @cached_property
    def last_model_call(self) -> dict[str, Step]:
        """The last model call inside each step that has one."""
        return {step.parent: step for step in self.order if step.kind == "model" and step.parent}

    def _final_step(self, report: RunReport) -> Step:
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
