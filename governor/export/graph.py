"""A run's graph as DOT or Mermaid. A step with children is drawn in a frame with them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise

from governor.export import SIGNATURE, printable
from governor.records import Diagnosis, RunReport, Step

_MAX_LINE_LENGTH = 160
_PATH_COLOUR = "#d97706"
_COLOURS = {
    "ok": ("#ffffff", "#94a3b8"),
    "failed": ("#fee2e2", "#dc2626"),
    "refused": ("#fae8ff", "#a21caf"),
    "interrupted": ("#e0f2fe", "#0369a1"),
    "cancelled": ("#f1f5f9", "#94a3b8"),
    "suspect": ("#fef3c7", _PATH_COLOUR),
}
"""The fill and border colours for each status."""
_DOT_SHAPES = {"node": "box", "tool": "hexagon", "model": "ellipse", "retriever": "cylinder"}
_MERMAID_SHAPES = {"node": ("[", "]"), "tool": ("{{", "}}"), "model": ("([", "])"), "retriever": ("[(", ")]")}
# Mermaid reads HTML, Markdown, icons, maths and `direction TB` even between quotes. So escape nearly all.
_MERMAID_SPECIAL = re.compile(r"[^\w ,.]|(?<![^\W_])_|_(?![^\W_])|(?<!\d)\.|\.(?!\d)|(?<=direction) |^ ")


def dot_graph(name: str, statements: list[str]) -> str:
    """A DOT file that a later export may replace."""
    return "\n  ".join([f"digraph {name} {{", f"// {SIGNATURE}", *statements]) + "\n}\n"


def dot_node(name: str, label_lines: list[str], status: str, *attributes: str) -> str:
    """The DOT statement for a node, in the colours of its `status`."""
    fill, border = _COLOURS[status]
    style = ", ".join([*attributes, f'fillcolor="{fill}", color="{border}"'])
    return f"{name} [label={_dot_text(label_lines)}, {style}]"


def to_dot(report: RunReport, diagnosis: Diagnosis) -> str:
    layout = _GraphLayout(report, diagnosis)

    def box(step: Step) -> str:
        shape = f"shape={_DOT_SHAPES[step.kind]}"
        return dot_node(layout.names[step.id], layout.label_lines(step), layout.style_class(step), shape)

    lines = [
        f"label={_dot_text([report.task, report.id])}; labelloc=t; fontname=Helvetica",
        "node [style=filled, fontname=Helvetica, fontsize=11]",
        'edge [color="#64748b"]',
        *layout.nested_boxes(box, 'subgraph cluster_{} {{ label=""; style=rounded; color="#cbd5e1"', "}"),
    ]
    for source, target, control, on_path in layout.edges():
        styles = ["style=dashed"] * control + [f'color="{_PATH_COLOUR}", penwidth=2.5'] * on_path
        lines.append(f"{source} -> {target}" + (f" [{', '.join(styles)}]" if styles else ""))
    return dot_graph("run", lines)


def to_mermaid(report: RunReport, diagnosis: Diagnosis) -> str:
    layout = _GraphLayout(report, diagnosis)

    def box(step: Step) -> str:
        opening, closing = _MERMAID_SHAPES[step.kind]
        label = "<br>".join(map(_mermaid_text, layout.label_lines(step)))
        return f'{layout.names[step.id]}{opening}"{label}"{closing}:::{layout.style_class(step)}'

    lines = [f"%% {SIGNATURE}", *layout.nested_boxes(box, 'subgraph frame_{}[" "]', "end")]
    lines += [f"style frame_{layout.names[step]} fill:none,stroke:#cbd5e1" for step in layout.parent_ids]
    for number, (source, target, control, on_path) in enumerate(layout.edges()):
        lines.append(f"{source} {'-.->' if control else '-->'} {target}")
        if on_path:
            lines.append(f"linkStyle {number} stroke:{_PATH_COLOUR},stroke-width:3px")
    for style_class, (fill, border) in _COLOURS.items():
        lines.append(f"classDef {style_class} fill:{fill},stroke:{border},color:#0f172a")
    return "\n  ".join(["flowchart TD", *lines]) + "\n"


class _GraphLayout:
    def __init__(self, report: RunReport, diagnosis: Diagnosis) -> None:
        self._steps = report.steps
        self.names = {step.id: f"s{index}" for index, step in enumerate(report.steps, 1)}
        """Generated node names, so that the user's text only ever appears in labels."""
        self._children: defaultdict[str | None, list[Step]] = defaultdict(list)
        for step in report.steps:
            self._children[step.parent if step.parent in self.names else None].append(step)
        self.parent_ids = [step for step in self._children if step is not None]
        self._evidence = {suspect.step.id: suspect.evidence for suspect in diagnosis.suspects[:1]}
        self._path = set(pairwise(diagnosis.path))

    def style_class(self, step: Step) -> str:
        return "suspect" if step.id in self._evidence else step.status

    def label_lines(self, step: Step) -> list[str]:
        codes = dict.fromkeys(failure.code for failure in step.failures)
        outcome = " ".join([*([] if step.status == "ok" else [step.status]), *codes])
        evidence = [f"first suspect: {each}" for each in self._evidence.get(step.id, ())[:1]]
        return [line for line in (step.id, outcome, *evidence) if line]

    def nested_boxes(
        self, box: Callable[[Step], str], opening: str, closing: str, parent: str | None = None
    ) -> Iterator[str]:
        """A line for each step. A step with children is wrapped, with them, in `opening` and `closing`."""
        for step in self._children.get(parent, ()):
            if step.id in self._children:
                yield opening.format(self.names[step.id])
                inner = self.nested_boxes(box, opening, closing, step.id)
                yield from (f"  {line}" for line in (box(step), *inner))
                yield closing
            else:
                yield box(step)

    def edges(self) -> Iterator[tuple[str, str, bool, bool]]:
        """For each edge: source, target, whether it is a control edge, and whether it is on the suspect's path."""
        for step in self._steps:
            control = set(step.control)
            for source in step.upstream:
                if source in self.names:
                    on_path = (source, step.id) in self._path
                    yield self.names[source], self.names[step.id], source in control, on_path


def _truncate(line: str) -> str:
    """Shorten in the middle, since a step's id ends in its number."""
    half = _MAX_LINE_LENGTH // 2
    return printable(line if len(line) <= _MAX_LINE_LENGTH else f"{line[:half]}…{line[-half:]}")


def _dot_text(lines: list[str]) -> str:
    # Graphviz reads HTML entities and backslash codes even in a plain string.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(_truncate(line).translate(escapes) for line in lines) + '"'


def _mermaid_text(line: str) -> str:
    return _MERMAID_SPECIAL.sub(lambda found: f"#{ord(found[0])};", _truncate(line))
