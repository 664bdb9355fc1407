"""Describes the public surface of the `governor` package that is imported, in the form of a snapshot."""

import functools
import inspect
import json
import types
import typing
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from unittest import mock
from uuid import UUID

import typer.core
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from pydantic import BaseModel

import governor
import governor.cli
import governor.operations
import governor.testing
from governor import Governor
from governor.testing import ScriptedModel, call
from tests.compat.snapshots import DATA

# Python API


def describe_api():
    snapshot = {}
    for module in (governor, governor.testing, governor.operations):
        exports = {name: getattr(module, name) for name in module.__all__}
        snapshot[module.__name__] = {
            name: "class" if inspect.isclass(value) else "function" for name, value in exports.items()
        }
        for name, value in exports.items():
            if hasattr(value, "__origin__"):  # a type alias
                continue
            if not inspect.isclass(value):
                snapshot[f"{name}()"] = _describe_signature(value)
                continue
            snapshot |= _describe_class(name, value)
            if issubclass(value, BaseModel):
                snapshot |= _describe_model(name, value)
            elif _is_ours(value.__init__):
                snapshot[f"{name}()"] = _describe_signature(value.__init__)
    for name, instance in _instances().items():
        snapshot |= _describe_class(name, type(instance))
        attributes = [*getattr(instance, "__dict__", ()), *getattr(instance, "_fields", ())]
        snapshot[name] |= {each: "attribute" for each in attributes if not each.startswith("_")}
    return snapshot


def _instances():
    """Objects whose class is not exported, or whose attributes are set by the constructor."""

    def echo(text: str) -> str:
        return text

    model = ScriptedModel(["Hello."])
    model.invoke("Hello?")
    failure = governor.Failure(code="TIMEOUT", level="ERROR", message="", step="a#1", action="raise")
    with closing(Governor(store="memory://")) as gov:
        with gov.run() as run:
            pass
        return {
            "Governor.run(...)": run,
            "Governor.planner(...)": gov.planner(model, [echo]),
            "ScriptedModel(...).requests[]": model.requests[0],
            "FakeClock(...)": governor.testing.FakeClock(),
            "Delay(...)": governor.testing.Delay(1),
            "StepFailed(...)": governor.StepFailed(failure),
            "RunStopped(...)": governor.RunStopped(failure, run.report),
            "PlanError(...)": governor.PlanError("wrong"),
            "PlanError(...).problems[]": governor.PlanError("wrong").problems[0],
            "PlanFailed(...)": governor.PlanFailed(failure, "run", "A", {}),
            "PlanPaused(...)": governor.PlanPaused("run", {}, {}),
        }


_SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def _describe_class(name, cls):
    """Its public members and base classes, and each method's signature. What a library defines is left out."""
    members, signatures = {}, {}
    for base in reversed(cls.__mro__):
        if base is not cls and _is_public_base(base):
            members[f"subclass of {base.__name__}"] = "yes"
        for member, value in vars(base).items() if _is_ours(base) else ():
            if member.startswith("_") and member not in _SPECIAL_METHODS:
                continue
            function = getattr(value, "__func__", value)
            if inspect.isfunction(function) and _is_ours(function):
                members[member] = "async method" if inspect.iscoroutinefunction(function) else "method"
                if member not in ("__exit__", "__aexit__"):  # Python calls these by position.
                    signatures[f"{name}.{member}()"] = _describe_signature(function)
            elif isinstance(value, property | functools.cached_property):
                members[member] = "attribute"
            elif isinstance(value, str | int | float | None) and member != "description":
                members[member] = f"= {value!r}"
    return {name: members, **signatures}


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("governor")


def _is_public_base(base):
    exported = (*governor.__all__, *governor.operations.__all__)
    return base.__name__ in (*exported, "Exception", "BaseModel", "BaseChatModel", "tuple")


def _describe_signature(function):
    """Each parameter's kind, its position if it can be passed by position, and its default."""
    parameters = [
        each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")
    ]
    described = {}
    for position, parameter in enumerate(parameters):
        default = "required" if parameter.default is parameter.empty else f"= {parameter.default!r}"
        described[parameter.name] = {
            parameter.POSITIONAL_ONLY: f"only position {position}, {default}",
            parameter.POSITIONAL_OR_KEYWORD: f"position {position}, {default}",
            parameter.VAR_POSITIONAL: f"* from position {position}",
            parameter.KEYWORD_ONLY: f"keyword, {default}",
            parameter.VAR_KEYWORD: "**",
        }[parameter.kind]
    return described


def _describe_model(path, model):
    """The fields of a model and of the models inside it, which are named by path since they are not exported."""
    fields, nested = {"frozen": str(model.model_config.get("frozen"))}, {}
    for name, field in model.model_fields.items() if model is not ScriptedModel else ():
        default = field.get_default(call_default_factory=True)
        shown = "{}" if isinstance(default, BaseModel) else repr(default)
        names = set()
        for part in _leaf_types(field.annotation):
            if inspect.isclass(part) and issubclass(part, BaseModel):
                names.add("model")
                if part.__name__ not in ("Step", "Failure"):  # These are described under their own names.
                    nested |= _describe_model(f"{path}.{name}", part)
                    if not path.startswith("Protocol"):
                        nested |= _describe_class(f"{path}.{name}", part)
            elif isinstance(part, str):
                fields[f"{name}={part}"] = "allowed"
            elif getattr(part, "__module__", None) in ("builtins", "decimal", "datetime"):
                names.add(part.__name__)
        fields[name] = (
            f"{' '.join(sorted(names)) or 'any'}, {'required' if field.is_required() else f'= {shown}'}"
        )
    return {f"{path} fields": fields, **nested}


def _leaf_types(annotation):
    """The classes, containers included, and the literal values that an annotation is made of."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None:
        yield annotation
    elif origin is typing.Annotated:
        yield from _leaf_types(arguments[0])
    else:
        if origin not in (typing.Union, types.UnionType, typing.Literal):
            yield origin
        for argument in arguments:
            yield from _leaf_types(argument)


# Protocol files


def describe_protocol_keys():
    """Each key as it is written in a file, with its default and allowed values, from the published JSON Schema."""
    root = json.loads((Path(governor.__file__).parents[1] / "protocols/protocol.schema.json").read_text())
    snapshot = {}

    def alternatives(schema):
        if "$ref" in schema:
            return alternatives(root["$defs"][schema["$ref"].rpartition("/")[2]])
        inner = [*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")]
        return [schema, *(found for each in inner if isinstance(each, dict) for found in alternatives(each))]

    def describe(path, section):
        keys = snapshot[path] = {}
        for key, schema in section["properties"].items():
            required = key in section.get("required", ())
            keys[key] = "required" if required else f"= {json.dumps(schema.get('default'))}"
            for each in alternatives(schema):
                keys.update({f"{key}={value}": "allowed" for value in each.get("enum", ())})
                if "properties" in each:
                    describe(f"{path}.{key}", each)

    describe("protocol", root)
    return snapshot


# Command line


def describe_commands():
    with mock.patch.object(typer.core.TyperGroup, "main", autospec=True) as started:
        governor.cli.main([])
    return _describe_command("governor", started.call_args.args[0])


def _describe_command(path, command):
    members, snapshot = {}, {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        default = "required" if parameter.required else f"= {parameter.default}"
        if parameter in arguments:
            kind = "many" if parameter.nargs == -1 else "one"
            members[f"argument {arguments.index(parameter)}"] = f"{kind}, {default}"
            continue
        kind = "flag" if parameter.is_flag else "many" if parameter.multiple else "one"
        for name in parameter.opts:
            members[name] = f"{kind}, {default}" if name.startswith("--") else max(parameter.opts, key=len)
        members |= dict.fromkeys(parameter.secondary_opts, f"not {parameter.opts[0]}")
    for name, subcommand in getattr(command, "commands", {}).items():
        snapshot |= _describe_command(f"{path} {name}", subcommand)
    return {path: members, **snapshot}


# Hashes


class Address(BaseModel):
    city: str
    floor: int = 0


@dataclass
class Point:
    x: int
    y: float


VALUES = {
    "none": None,
    "text": "Grüße, 世界\n",
    "long text": "abc " * 50_000,
    "json text": '{"b": 1, "a": [true, null]}',
    "numbers": [0, -1, 2**70, 1.0, 0.1, 1e300, True],
    "nested": {"b": [1, {"d": None, "c": "x"}], "a": {}},
    "rows": [{"id": number, "price": number / 4} for number in range(300)],
    "secret": {"password": "example", "user": "a"},
    "collections": {"tuple": (1, 2), "set": {3, 1, 2}, "integer keys": {2: "b", 1: "a"}},
    "scalars": [Decimal("1.50"), date(2024, 1, 2), datetime(2024, 1, 2, 3, tzinfo=UTC), UUID(int=7), b"\xff"],
    "pydantic model": Address(city="Oslo"),
    "dataclass": Point(1, 2.5),
}
CONVERSATION = [
    SystemMessage("Be brief."),
    HumanMessage("Where is order 7?"),
    AIMessage("", tool_calls=[{"name": "find", "args": {"order": 7}, "id": "call-1"}]),
    ToolMessage("shipped", tool_call_id="call-1"),
]


def describe_hashes():
    """Stored runs, journals, caches and recordings are matched by these hashes."""
    snapshot = {}
    for name, protocol in {"empty protocol": {}, "protocol.yaml": DATA / "protocol.yaml"}.items():
        with closing(Governor(protocol, store="memory://")) as gov, gov.run() as run:
            snapshot[name] = {"hash": run.report.protocol_hash}

    def hashes(runnable, value):
        with gov.run() as run:
            runnable.invoke(value)
        step = run.report.steps[0]
        return {"input": step.input_hash, "output": step.output_hash}

    def echo(value):
        """Returns its argument."""
        return value

    with closing(Governor(store="memory://")) as gov:
        for name, value in VALUES.items():
            snapshot[f"tool: {name}"] = hashes(gov.tool(echo), {"value": value})
        tool_call = {**call("echo", value=VALUES["nested"]), "id": "call-1"}
        snapshot["tool: a model's call"] = hashes(gov.tool(echo), tool_call)
        snapshot["node: messages"] = hashes(RunnableLambda(gov.node(echo)), {"messages": CONVERSATION})
        for name, reply in {"text": "It has shipped.", "tool call": call("find", order=8)}.items():
            snapshot[f"model: {name}"] = hashes(gov.wrap(ScriptedModel([reply])), CONVERSATION)
    return snapshot


SURFACES = {
    "api": describe_api,
    "protocol_keys": describe_protocol_keys,
    "commands": describe_commands,
    "hashes": describe_hashes,
}
