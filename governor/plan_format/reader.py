"""Reads a plan from text: turns each DOT node's label and `args` into a step."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from governor.errors import PlanError, PlanProblem
from governor.plan_format.lexer import tokenize_graph
from governor.plan_format.model import MAX_BYTES, MAX_DEPTH, TOO_LARGE, Plan, PlanStep
from governor.plan_format.parser import DotNode, parse_nodes
from governor.plan_format.references import NAME, REFERENCE, Reference, Source
from governor.util.error_text import QUOTES_HINT, has_typographic_quotes, quoted, shorten
from governor.util.serialization import fix_surrogates

_LINE_BREAK = re.compile(r"\n|(?<!\\)\\++[nlr]")
_FIELD = re.compile(r"(?i)(input|output|arg)s?\s*+[:=](.*)")
_EMPTY_VALUES = ("", "-", "none", "None", "null", "{}", "[]", "()")
_JSON_TOKEN = re.compile(
    rf"""(?P<string>"(?:[^"\\]++|\\.)*+"?) | '(?P<single>(?:[^'\\]++|\\.)*+)'?
    | (?P<reference>{REFERENCE.replace(" ", "[ ]")}|\$\d[\w.]*+) | (?P<space>\s++|\\++[nlrt]?)
    | (?P<constant>True|False|None) | ,(?=\s*+[]}}])""",
    re.VERBOSE | re.DOTALL,
)


def read_plan(text: str) -> Plan:
    """Read the plan in a file's text or a model's reply. Raises PlanError if there is no valid graph.

    Errors within a step go into the plan's `problems`, so that validation reports them with all the others.
    """
    if not isinstance(text, str):
        raise PlanError(f"A plan is DOT text, not {type(text).__name__}. For a file, pass its read_text().")
    if len(text) > MAX_BYTES or len(text.encode(errors="replace")) > MAX_BYTES:
        raise PlanError(TOO_LARGE)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        message = "There is a NUL character, as in UTF-16 read as UTF-8. Save it as UTF-8."
        raise PlanError(PlanProblem(message, line=line))
    nodes = parse_nodes(tokenize_graph(fix_surrogates(text)))
    if not nodes:
        raise PlanError('The graph has no steps. Write each as A [label="operation"];')
    # `node [args=...]` copies one text to every step.
    if sum(len(value.text) for node in nodes for value in node.attributes.values()) > MAX_BYTES:
        raise PlanError(TOO_LARGE)
    steps = [_StepReader(node) for node in nodes]
    return Plan(tuple(each.step for each in steps), tuple(found for each in steps for found in each.problems))


def read_plan_file(path: str | Path) -> str:
    try:
        with Path(path).open("rb") as file:
            return decode_plan(file.read(MAX_BYTES + 1))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise PlanError(f"Cannot read {shorten(str(path), 1000)}: {reason}.") from None


def decode_plan(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise PlanError(TOO_LARGE)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = PlanProblem("This is not UTF-8 or UTF-16 text. Save it as UTF-8.", line=line)
        raise PlanError(problem) from None


class _StepReader:
    def __init__(self, node: DotNode) -> None:
        label = node.attributes.get("label")
        self.id, self.line = node.id, label.line if label else node.line
        self.problems: list[PlanProblem] = []
        self.fields: dict[str, list[str]] = {"input": [], "output": [], "arg": []}
        for key, value in node.attributes.items():
            if key != "label" and value.text.strip() not in _EMPTY_VALUES:
                self.fields[key.removesuffix("s")].append(value.text)
        if not node.id or not node.id.isprintable() or len(node.id) > 200 or "\\" in node.id:
            self.id = shorten(node.id) or '""'
            self.report("This cannot be a step's id. Use a short name, such as A.")
        if node.conflict:
            self.line = node.conflict.line
            self.report(f"Its {quoted(node.conflict.text)} is given twice. Give each step an id of its own.")
        operation = self.parse_label(label.text.replace("\\N", self.id) if label else "")
        after = tuple(sorted(node.predecessors))
        inputs, output, args = self.parse_inputs(), self.parse_output(), self.parse_args()
        self.step = PlanStep(self.id, operation, inputs, output, args, after, self.line)

    def report(self, message: str) -> None:
        self.problems.append(PlanProblem(message, self.id, self.line))

    def parse_label(self, text: str) -> str:
        """Return the operation's name, and add the label's other lines to `fields`."""
        lines = [line for part in _LINE_BREAK.split(text) if (line := part.strip())]
        if not lines:
            example = f'{shorten(self.id)} [label="operation"]'
            self.report(f"It has no label. Declare it as {example}, or remove its arrows.")
            return ""
        last: list[str] = []
        for line in lines[1:]:
            if found := _FIELD.fullmatch(line):
                last = self.fields[found[1].lower()]
                last += [] if found[2].strip() in _EMPTY_VALUES else [found[2].strip()]
            elif last and last[-1].endswith(","):
                last.append(line)
            else:
                self.report(f"{quoted(line)} is neither `input:` nor `output:`. Put values in `args`.")
        return lines[0]

    def parse_inputs(self) -> tuple[Reference, ...]:
        text = ",".join(self.fields["input"])
        found: list[Reference] = []
        for braced, bare in re.findall(r"\$?\{+([^{}]*+)\}*+|([^,{]++)", text):
            for name in filter(None, map(str.strip, (braced or bare).split(","))):
                source: Source | None = "input" if braced else None if name.startswith("$") else "output"
                if reference := Reference.parse(name.removeprefix("$"), source):
                    found.append(reference)
                else:
                    hint = "Write {name} for an input, or the name of an output. Put values in `args`."
                    self.report(f"The input {quoted(name)} is not a name. {hint}")
        return tuple(dict.fromkeys(found))

    def parse_output(self) -> str | None:
        if not (text := ", ".join(self.fields["output"])):
            return None
        if found := re.fullmatch(rf"\$?({NAME})|\{{({NAME})\}}", text.strip().rstrip(",;")):
            return found[1] or found[2]
        several = "A step has one output, whose parts are read as `$name.part`."
        hint = several if "," in text else "Use letters, digits and underscores."
        self.report(f"The output {quoted(text)} is not a name. {hint}")
        return None

    def parse_args(self) -> dict[str, Any] | None:
        if not (text := " ".join(self.fields["arg"])):
            return None
        errors = []
        # DOT leaves `\\` as it is, but in text that was escaped as a JSON string it means one backslash.
        for candidate in dict.fromkeys((text, text.replace("\\\\", "\\"))):
            try:
                return _parse_args(candidate)
            except ValueError as error:
                errors.append(getattr(error, "msg", str(error)))
        example = r'Write it like args="{\"rows\": \"$sales\", \"limit\": 5}".'
        hint = QUOTES_HINT if has_typographic_quotes(text) else example
        self.report(f"`args` is not a JSON object: {shorten(errors[0], 200)}. {hint}")
        return None


def _parse_args(text: str) -> dict[str, Any] | None:
    # Counted before parsing, since the depth at which `json` gives up depends on the interpreter.
    brackets = re.findall(r"[][{}]", _JSON_TOKEN.sub("", text))
    if MAX_DEPTH + 1 in accumulate(1 if each in "[{" else -1 for each in brackets):
        raise ValueError(f"it is nested past the limit of {MAX_DEPTH} levels")
    data = json.loads(_JSON_TOKEN.sub(_repair_json_token, text), strict=False, object_pairs_hook=_unique_keys)
    json.dumps(data, allow_nan=False, ensure_ascii=False).encode()  # Raises for NaN or a lone surrogate.
    if not isinstance(data, dict):
        raise ValueError("it does not name its parameters")
    return data or None


def _repair_json_token(found: re.Match[str]) -> str:
    match found.lastgroup:
        case "string":
            return found[0]
        case "single":
            text = re.sub(r'\\.|"', lambda m: {"\\'": "'", '"': '\\"'}.get(m[0], m[0]), found["single"])
            return f'"{text}"'
        case "reference":
            return json.dumps(found[0])
        case "constant":
            return found[0].lower().replace("none", "null")
    return " "


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f"it has {quoted(key)} twice")
        data[key] = value
    return data
