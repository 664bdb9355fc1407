"""A run's graph as DOT or Mermaid. A step that has others inside it is drawn in a frame with them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise

from governor.export import SIGNATURE, printable
from governor.records import Diagnosis, RunReport, Step

_LONGEST_LINE = 160
_PATH = "#d97706"
_COLOURS = {
    "ok": ("#ffffff", "#94a3b8"),
    "failed": ("#fee2e2", "#dc2626"),
    "refused": ("#fae8ff", "#a21caf"),
    "interrupted": ("#e0f2fe", "#0369a1"),
    "cancelled": ("#f1f5f9", "#94a3b8"),
    "suspect": ("#fef3c7", _PATH),
}
"""Fill and border."""
_DOT_SHAPES = {"node": "box", "tool": "hexagon", "model": "ellipse", "retriever": "cylinder"}
_MERMAID_SHAPES = {"node": ("[", "]"), "tool": ("{{", "}}"), "model": ("([", "])"), "retriever": ("[(", ")]")}
# Mermaid reads HTML, Markdown, icons, maths and `direction TB` even between quotes. Little is left as it is.
_MERMAID_SPECIAL = re.compile(r"[^\w ,.]|(?<![^\W_])_|_(?![^\W_])|(?<!\d)\.|\.(?!\d)|(?<=direction) |^ ")


def to_dot(report: RunReport, diagnosis: Diagnosis) -> str:
    drawing = _Drawing(report, diagnosis)

    def box(step: Step) -> str:
        fill, border = _COLOURS[drawing.look(step)]
        label = _dot_text(drawing.lines(step))
        style = f'shape={_DOT_SHAPES[step.kind]}, fillcolor="{fill}", color="{border}"'
        return f"{drawing.names[step.id]} [label={label}, {style}]"

    lines = [
        f"// {SIGNATURE}",
        f"label={_dot_text([report.task, report.id])}; labelloc=t; fontname=Helvetica",
        "node [style=filled, fontname=Helvetica, fontsize=11]",
        'edge [color="#64748b"]',
        *drawing.nested(box, 'subgraph cluster_{} {{ label=""; style=rounded; color="#cbd5e1"', "}"),
    ]
    for source, target, control, on_path in drawing.edges():
        styles = ["style=dashed"] * control + [f'color="{_PATH}", penwidth=2.5'] * on_path
        lines.append(f"{source} -> {target}" + (f" [{', '.join(styles)}]" if styles else ""))
    return "digraph run {\n" + _indented(lines) + "}\n"


def to_mermaid(report: RunReport, diagnosis: Diagnosis) -> str:
    drawing = _Drawing(report, diagnosis)

    def box(step: Step) -> str:
        opening, closing = _MERMAID_SHAPES[step.kind]
        label = "<br>".join(map(_mermaid_text, drawing.lines(step)))
        return f'{drawing.names[step.id]}{opening}"{label}"{closing}:::{drawing.look(step)}'

    lines = [f"%% {SIGNATURE}", *drawing.nested(box, 'subgraph frame_{}[" "]', "end")]
    lines += [f"style frame_{drawing.names[step]} fill:none,stroke:#cbd5e1" for step in drawing.framed]
    for number, (source, target, control, on_path) in enumerate(drawing.edges()):
        lines.append(f"{source} {'-.->' if control else '-->'} {target}")
        if on_path:
            lines.append(f"linkStyle {number} stroke:{_PATH},stroke-width:3px")
    for look, (fill, border) in _COLOURS.items():
        lines.append(f"classDef {look} fill:{fill},stroke:{border},color:#0f172a")
    return "flowchart TD\n" + _indented(lines)


class _Drawing:
    def __init__(self, report: RunReport, diagnosis: Diagnosis) -> None:
        self._steps = report.steps
        self.names = {step.id: f"s{place}" for place, step in enumerate(report.steps, 1)}
        """Names of our own, so that users' text is only ever in labels."""
        self._inside: defaultdict[str | None, list[Step]] = defaultdict(list)
        for step in report.steps:
            self._inside[step.parent if step.parent in self.names else None].append(step)
        self.framed = [step for step in self._inside if step is not None]
        self._evidence = {suspect.step.id: suspect.evidence for suspect in diagnosis.suspects[:1]}
        self._path = set(pairwise(diagnosis.path))

    def look(self, step: Step) -> str:
        return "suspect" if step.id in self._evidence else step.status

    def lines(self, step: Step) -> list[str]:
        codes = dict.fromkeys(failure.code for failure in step.failures)
        outcome = " ".join([*([] if step.status == "ok" else [step.status]), *codes])
        evidence = [f"first suspect: {each}" for each in self._evidence.get(step.id, ())[:1]]
        return [line for line in (step.id, outcome, *evidence) if line]

    def nested(
        self, box: Callable[[Step], str], opening: str, closing: str, parent: str | None = None
    ) -> Iterator[str]:
        for step in self._inside.get(parent, ()):
            if step.id in self._inside:
                yield opening.format(self.names[step.id])
                yield from (f"  {line}" for line in (box(step), *self.nested(box, opening, closing, step.id)))
                yield closing
            else:
                yield box(step)

    def edges(self) -> Iterator[tuple[str, str, bool, bool]]:
        """Each edge's two ends, whether it is one of control, and whether it is on the first suspect's path."""
        for step in self._steps:
            control = set(step.control)
            for source in step.upstream:
                if source in self.names:
                    on_path = (source, step.id) in self._path
                    yield self.names[source], self.names[step.id], source in control, on_path


def _short(line: str) -> str:
    """Cut in the middle, since a step's id ends in its number."""
    half = _LONGEST_LINE // 2
    return printable(line if len(line) <= _LONGEST_LINE else f"{line[:half]}…{line[-half:]}")


def _dot_text(lines: list[str]) -> str:
    # Graphviz reads HTML entities and backslash codes even in a plain string.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(_short(line).translate(escapes) for line in lines) + '"'


def _mermaid_text(line: str) -> str:
    return _MERMAID_SPECIAL.sub(lambda found: f"#{ord(found[0])};", _short(line))


def _indented(lines: list[str]) -> str:
    return "".join(f"  {line}\n" for line in lines)
