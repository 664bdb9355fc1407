"""Writes a plan as standard DOT that reads back as the same plan."""

import json
import re

from governor.plan_format.lexer import KEYWORDS
from governor.plan_format.model import Plan, PlanStep


def write_plan(plan: Plan) -> str:
    arrows = [f"{_format_id(tail)} -> {_format_id(step.id)};" for step in plan.steps for tail in step.after]
    return "\n  ".join(["digraph G {", *map(_node_statement, plan.steps), *arrows]) + "\n}\n"


def _node_statement(step: PlanStep) -> str:
    attributes = ["label=" + _dot_string("\\n".join(label_lines(step)))]
    if step.args:
        text = json.dumps(step.args, ensure_ascii=False)
        # DOT has no way to write a backslash before a quote.
        text = re.sub(r"\\.", lambda found: "\\u0022" if found[0] == '\\"' else found[0], text)
        attributes.append("args=" + _dot_string(text.replace("\ufeff", "\\ufeff")))
    return f"{_format_id(step.id)} [{', '.join(attributes)}];"


def label_lines(step: PlanStep) -> list[str]:
    inputs = ", ".join(str(each) if each.source else f"${each}" for each in step.inputs)
    fields = {"input": inputs, "output": step.output}
    return [step.operation, *(f"{name}: {text}" for name, text in fields.items() if text)]


def _format_id(name: str) -> str:
    plain = name.isascii() and name.isidentifier() and name.lower() not in KEYWORDS
    return name if plain else _dot_string(name)


def _dot_string(text: str) -> str:
    return '"' + text.replace('"', '\\"') + '"'
