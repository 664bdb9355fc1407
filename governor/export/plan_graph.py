"""Draws a plan. The graph is rebuilt from the steps, so none of the file's own attributes is rendered."""

import json
import struct
import zlib
from collections.abc import Sequence
from contextlib import closing

from governor.errors import GovernorError, PlanProblem
from governor.export import SIGNATURE
from governor.export.graph import dot_graph, dot_node
from governor.plan_format.model import Plan
from governor.plan_format.writer import label_lines

MAX_IMAGE_SIZE = 400
"""The limit on steps, and on arrows. Graphviz can take minutes to lay out more."""
_MAX_ARGS = 12
_PNG_HEADER_BYTES = 33


def to_dot(plan: Plan, problems: Sequence[PlanProblem]) -> str:
    """Return the drawing as DOT. A dependency without an arrow is dashed, and a step with a problem is red."""
    names = {step.id: f"s{number}" for number, step in enumerate(plan.steps, 1)}
    errors = {problem.step: problem.message for problem in reversed(problems)}
    lines = [
        'size="200,200"; nslimit=4; mclimit=0.5',
        'node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11]',
        'edge [color="#64748b"]',
    ]
    for step in plan.steps:
        operation, *fields = label_lines(step)
        items = (step.args or {}).items()
        args = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in items]
        text = [f"{step.id}: {operation}", *fields, *args[:_MAX_ARGS], *["..."] * (len(args) > _MAX_ARGS)]
        error = [errors[step.id]] if step.id in errors else []
        lines.append(dot_node(names[step.id], text + error, "failed" if error else "ok"))
    for tail, head, explicit in _dependencies(plan):
        lines.append(f"{names[tail]} -> {names[head]}{'' if explicit else ' [style=dashed]'}")
    return dot_graph("plan", lines)


def to_image(plan: Plan, problems: Sequence[PlanProblem], image_format: str) -> bytes:
    """Render the drawing as SVG or PNG, signed so that a later drawing may replace the file."""
    if max(len(plan.steps), len(_dependencies(plan))) > MAX_IMAGE_SIZE:
        raise GovernorError(
            f"A picture has a limit of {MAX_IMAGE_SIZE} steps and {MAX_IMAGE_SIZE} arrows. "
            "Give --format dot, and lay that out with Graphviz."
        )
    try:
        import pygraphviz  # type: ignore[import-untyped]
    except ImportError:
        raise GovernorError('Pictures need the extra `plans`. Run: pip install "pygraphviz>=2"') from None
    with closing(pygraphviz.AGraph()) as graph:
        data: bytes = graph.from_string(to_dot(plan, problems)).draw(format=image_format, prog="dot")
    if image_format == "svg":
        return data.replace(b"?>\n", f"?>\n<!-- {SIGNATURE} -->\n".encode(), 1)
    chunk = b"tEXtComment\0" + SIGNATURE.encode()
    signed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return data[:_PNG_HEADER_BYTES] + signed + data[_PNG_HEADER_BYTES:]


def _dependencies(plan: Plan) -> list[tuple[str, str, bool]]:
    """Return (tail, head, whether the plan has that arrow) for each dependency."""
    producers = {step.output: step.id for step in reversed(plan.steps) if step.output}
    arrows = []
    for step in plan.steps:
        inputs = {each.name for each in step.inputs if each.source == "input"}
        explicit = set(step.after)
        sources = [(each.name, each.source) for each in step.references(producers)]
        consumed = [name for name, source in sources if source == "output" or not (source or name in inputs)]
        tails = dict.fromkeys([*(producers[name] for name in consumed if name in producers), *step.after])
        arrows += [(tail, step.id, tail in explicit) for tail in tails]
    return arrows
