"""Names the steps that brought in the data for which a data-flow rule stopped a call."""

from collections.abc import Iterator

from governor.attribution.graph import UpstreamGraph
from governor.records import SOURCE_MARK, Step
from governor.util.error_text import shorten

MAX_SOURCES = 3
MAX_INPUT_SHOWN = 120


def data_flow_evidence(graph: UpstreamGraph) -> Iterator[tuple[str, str]]:
    """Each such step's id, with a line of evidence."""
    untrusted = [step for step in graph.order if "untrusted" in step.marks]
    # A call that asks a person is two steps: the question, and what followed the answer.
    calls, last_tries = (
        set(map(_call_of, graph.order)),
        {_call_of(step): step for step in graph.steps.values()},
    )
    for step in graph.steps.values():
        if not stops_data_flow(step) or _call_of(step) not in calls:
            continue
        if step.status == "interrupted" and last_tries[_call_of(step)].status not in (
            "interrupted",
            "refused",
        ):
            continue  # A person approved it.
        sources = [each.removeprefix(SOURCE_MARK) for each in step.marks if each.startswith(SOURCE_MARK)]
        for source in sources or _untrusted_before(step, untrusted):
            if source in graph.steps:
                yield source, _describe(graph.steps[source], step)


def stops_data_flow(step: Step) -> bool:
    """Whether a data-flow rule objected to a call."""
    return any(each == "tainted" or each.startswith(SOURCE_MARK) for each in step.marks)


def _call_of(step: Step) -> tuple[str, str]:
    return step.name, step.call_id or step.input_hash


def _untrusted_before(step: Step, untrusted: list[Step]) -> list[str]:
    """Those that gave the call an argument or, if none did, the latest."""

    def is_sibling(other: Step) -> bool:
        return bool(step.call_id and other.call_id) and other.upstream[:1] == step.upstream[:1]

    earlier = [each.id for each in untrusted if each.number < step.number and not is_sibling(each)]
    origins = {source for sources in step.origins.values() for source in sources}
    return [each for each in earlier if each in origins] or earlier[-MAX_SOURCES:]


def _describe(source: Step, stopped: Step) -> str:
    arguments = " and ".join(f"`{name}`" for name, origins in stopped.origins.items() if source.id in origins)
    data = (
        f"the value of {arguments} for {stopped.id}" if arguments else f"untrusted data before {stopped.id}"
    )
    outcome = {"refused": "was refused", "interrupted": "needed an approval"}.get(stopped.status)
    given = f"called with {shorten(source.input, MAX_INPUT_SHOWN)}, it " if source.input else ""
    return f"{given}brought in {data}, which {outcome or 'a rule would have stopped'}"
