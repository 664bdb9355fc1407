"""A plan as a drawing. It is built afresh from the steps, so none of the file's own attributes is rendered."""

import json
import struct
import zlib
from collections.abc import Sequence
from contextlib import closing

from governor.errors import GovernorError, PlanProblem
from governor.export import SIGNATURE
from governor.export.graph import _COLOURS, _dot_text, _indented
from governor.plan_format.model import Plan
from governor.plan_format.parser import graphviz
from governor.plan_format.writer import label_lines

MAX_DRAWN = 400
"""Steps, and arrows. Graphviz can take minutes to lay out more."""
_LINES = 12
_PNG_HEADER = 33


def dot(plan: Plan, problems: Sequence[PlanProblem]) -> str:
    """A dependency whose arrow was left out is dashed, and a step with a problem is red."""
    names = {step.id: f"s{place}" for place, step in enumerate(plan.steps, 1)}
    faults = {problem.step: problem.message for problem in reversed(problems)}
    lines = [
        f"// {SIGNATURE}",
        'size="200,200"; nslimit=4; mclimit=0.5',
        'node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11]',
        'edge [color="#64748b"]',
    ]
    for step in plan.steps:
        operation, *fields = label_lines(step)
        args = [
            f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in (step.args or {}).items()
        ]
        text = [f"{step.id}: {operation}", *fields, *args[:_LINES], *["..."] * (len(args) > _LINES)]
        fill, border = _COLOURS["failed" if step.id in faults else "ok"]
        label = _dot_text([*text, faults[step.id]] if step.id in faults else text)
        lines.append(f'{names[step.id]} [label={label}, fillcolor="{fill}", color="{border}"]')
    for tail, head, drawn in _arrows(plan):
        lines.append(f"{names[tail]} -> {names[head]}{'' if drawn else ' [style=dashed]'}")
    return "digraph plan {\n" + _indented(lines) + "}\n"


def picture(plan: Plan, problems: Sequence[PlanProblem], form: str) -> bytes:
    if max(len(plan.steps), len(_arrows(plan))) > MAX_DRAWN:
        raise GovernorError(
            f"A picture has a limit of {MAX_DRAWN} steps and {MAX_DRAWN} arrows. "
            "Give --format dot, and lay that out with Graphviz."
        )
    with graphviz() as (library, _), closing(library.AGraph()) as graph:
        data: bytes = graph.from_string(dot(plan, problems)).draw(format=form, prog="dot")
    if form == "svg":
        return data.replace(b"?>\n", f"?>\n<!-- {SIGNATURE} -->\n".encode(), 1)
    chunk = b"tEXtComment\0" + SIGNATURE.encode()
    signed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return data[:_PNG_HEADER] + signed + data[_PNG_HEADER:]


def _arrows(plan: Plan) -> list[tuple[str, str, bool]]:
    givers = {step.output: step.id for step in reversed(plan.steps)}
    arrows = []
    for step in plan.steps:
        inputs = {each.name for each in step.inputs if each.source == "input"}
        read = [
            each.name
            for each in step.references()
            if each.source == "output" or (each.source is None and each.name not in inputs)
        ]
        tails = dict.fromkeys((givers[name] for name in read if name in givers), False)
        arrows += [
            (tail, step.id, drawn) for tail, drawn in (tails | dict.fromkeys(step.after, True)).items()
        ]
    return arrows
