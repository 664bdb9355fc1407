"""From text to a plan: what each node's label and `args` say."""

import json
import re
from pathlib import Path
from typing import Any

from governor.errors import PlanError, PlanProblem
from governor.plan_format.lexer import graph_in
from governor.plan_format.model import MAX_BYTES, MAX_DEPTH, TOO_LARGE, Plan, PlanStep
from governor.plan_format.parser import Node, nodes_of
from governor.plan_format.references import NAME, Reference, Source
from governor.util.messages import STRAIGHTEN, has_typographic_quotes, quoted, shorten
from governor.util.serialization import fix_surrogates

_BREAK = re.compile(r"\n|(?<!\\)\\++[nlr]")
_FIELD = re.compile(r"(?i)(input|output|arg)s?\s*+[:=](.*)")
_NOTHING = ("", "-", "none", "None", "null", "{}", "[]", "()")
_JSON_PART = re.compile(
    r"""(?P<string>"(?:[^"\\]++|\\.)*+"?) | '(?P<single>(?:[^'\\]++|\\.)*+)'?
    | (?P<reference>\$\{[\w.-]++\}|\$\w++(?:\.\w++|\[\d++\])*+) | (?P<space>\s++|\\++[nlrt]?)
    | (?P<constant>True|False|None) | ,(?=\s*+[]}])""",
    re.VERBOSE | re.DOTALL,
)


def read_plan(text: str) -> Plan:
    """The plan in a file's text or a model's reply.

    A step that cannot be read is among the plan's `problems`, so that `check` lists it with all the others.
    """
    if not isinstance(text, str):
        raise PlanError(f"A plan is DOT text, not {type(text).__name__}. For a file, pass its read_text().")
    if len(text) > MAX_BYTES or len(text.encode(errors="replace")) > MAX_BYTES:
        raise PlanError(TOO_LARGE)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PlanError(
            PlanProblem("There is a NUL character, as in UTF-16 read as UTF-8. Save it as UTF-8.", line=line)
        )
    nodes = nodes_of(graph_in(fix_surrogates(text)))
    if not nodes:
        raise PlanError('The graph has no steps. Write each as A [label="operation"];')
    # `node [args=...]` gives one text to every step.
    if sum(len(value.text) for node in nodes for value in node.attributes.values()) > MAX_BYTES:
        raise PlanError(TOO_LARGE)
    steps = [_StepReader(node) for node in nodes]
    return Plan(tuple(each.step for each in steps), tuple(found for each in steps for found in each.problems))


def read_file(path: str | Path) -> Plan:
    return read_plan(read_plan_file(path))


def read_plan_file(path: str | Path) -> str:
    try:
        with Path(path).open("rb") as file:
            return decoded(file.read(MAX_BYTES + 1))
    except (OSError, ValueError) as error:
        raise PlanError(
            f"Cannot read {shorten(str(path), 1000)}: {getattr(error, 'strerror', error)}."
        ) from None


def decoded(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise PlanError(TOO_LARGE)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PlanError(
            PlanProblem("This is not UTF-8 or UTF-16 text. Save it as UTF-8.", line=line)
        ) from None


class _StepReader:
    def __init__(self, node: Node) -> None:
        label = node.attributes.get("label")
        self.id, self.line = node.id, label.line if label else node.line
        self.problems: list[PlanProblem] = []
        self.fields: dict[str, list[str]] = {"input": [], "output": [], "arg": []}
        for key, value in node.attributes.items():
            if key != "label" and value.text.strip() not in _NOTHING:
                self.fields[key.removesuffix("s")].append(value.text)
        if not node.id or not node.id.isprintable() or len(node.id) > 200 or "\\" in node.id:
            self.id = shorten(node.id) or '""'
            self.refuse("This cannot be a step's id. Use a short name, such as A.")
        if node.repeated:
            self.line = node.repeated.line
            self.refuse(f"Its {quoted(node.repeated.text)} is given twice. Give each step an id of its own.")
        operation = self.label(label.text.replace("\\N", self.id) if label else "")
        self.step = PlanStep(
            self.id, operation, self.inputs(), self.output(), self.args(), node.after, self.line
        )

    def refuse(self, message: str) -> None:
        self.problems.append(PlanProblem(message, self.id, self.line))

    def label(self, text: str) -> str:
        lines = [line for part in _BREAK.split(text) if (line := part.strip())]
        if not lines:
            self.refuse(
                f'It has no label. Declare it as {shorten(self.id)} [label="operation"], or remove its arrows.'
            )
            return ""
        last: list[str] = []
        for line in lines[1:]:
            if found := _FIELD.fullmatch(line):
                last = self.fields[found[1].lower()]
                last += [] if found[2].strip() in _NOTHING else [found[2].strip()]
            elif last and last[-1].endswith(","):
                last.append(line)
            else:
                self.refuse(f"{quoted(line)} is neither `input:` nor `output:`. Put values in `args`.")
        return lines[0]

    def inputs(self) -> tuple[Reference, ...]:
        text = ",".join(self.fields["input"])
        found: list[Reference] = []
        for braced, bare in re.findall(r"\$?\{+([^{}]*+)\}*+|([^,{]++)", text):
            for name in filter(None, map(str.strip, (braced or bare).split(","))):
                source: Source | None = "input" if braced else None if name.startswith("$") else "output"
                if reference := Reference.read(name.removeprefix("$"), source):
                    found.append(reference)
                else:
                    mend = "Write {name} for an input, or the name of an output. Put values in `args`."
                    self.refuse(f"The input {quoted(name)} is not a name. {mend}")
        return tuple(dict.fromkeys(found))

    def output(self) -> str | None:
        if not (text := ", ".join(self.fields["output"])):
            return None
        if found := re.fullmatch(rf"\$?({NAME})|\{{({NAME})\}}", text.strip().rstrip(",;")):
            return found[1] or found[2]
        several = "A step has one output, whose parts are read as `$name.part`."
        mend = several if "," in text else "Use letters, digits and underscores."
        self.refuse(f"The output {quoted(text)} is not a name. {mend}")
        return None

    def args(self) -> dict[str, Any] | None:
        if not (text := " ".join(self.fields["arg"])):
            return None
        errors = []
        # DOT leaves `\\` as it is, but who escapes the text as a JSON string means one backslash by it.
        for reading in dict.fromkeys((text, text.replace("\\\\", "\\"))):
            try:
                return _json_object(reading)
            except ValueError as error:
                errors.append(getattr(error, "msg", str(error)))
        example = r'Write it like args="{\"rows\": \"$sales\", \"limit\": 5}".'
        mend = STRAIGHTEN if has_typographic_quotes(text) else example
        self.refuse(f"`args` is not a JSON object: {shorten(errors[0], 200)}. {mend}")
        return None


def _json_object(text: str) -> dict[str, Any] | None:
    too_deep = f"it is nested past the limit of {MAX_DEPTH} levels"
    try:
        data = json.loads(_JSON_PART.sub(_as_json, text), strict=False, object_pairs_hook=_unique)
        json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError(too_deep) from None
    if not isinstance(data, dict):
        raise ValueError("it does not name its parameters")
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return data or None
    raise ValueError(too_deep)


def _as_json(found: re.Match[str]) -> str:
    match found.lastgroup:
        case "string":
            return found[0]
        case "single":
            text = re.sub(r'\\.|"', lambda at: {"\\'": "'", '"': '\\"'}.get(at[0], at[0]), found["single"])
            return f'"{text}"'
        case "reference":
            return f'"{found[0]}"'
        case "constant":
            return found[0].lower().replace("none", "null")
    return " "


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f"it has {quoted(key)} twice")
        data[key] = value
    return data
