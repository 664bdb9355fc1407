import inspect
import typing

import pytest
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.graph.state import CompiledStateGraph
from langgraph.store.base import BaseStore
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider
from redis import Redis, RedisCluster
from sqlalchemy import URL
from sqlalchemy import Engine as SqlEngine

import governor
import governor.operations
import governor.testing
from governor import Governor
from governor.records import Record
from governor.stores import open_store

EXPORTED = {
    name: getattr(module, name)
    for module in (governor, governor.operations, governor.testing)
    for name in module.__all__
}
FOREIGN = [AgentMiddleware, BaseChatModel, BaseStore, BaseTool, CompiledStateGraph, RunnableConfig]
FOREIGN += [MeterProvider, Redis, RedisCluster, TracerProvider, SqlEngine, URL]
NOT_CONSTRUCTED_BY_USERS = ("Planner", "RunBlock")


def annotations_of(name, thing):
    if inspect.isclass(thing) and issubclass(thing, Record):
        yield from (field.annotation for field in thing.model_fields.values())
    members = list(vars(thing).items()) if inspect.isclass(thing) else [("", thing)]
    for member, value in members:
        function = getattr(value, "fget", None) or getattr(value, "__func__", value)
        is_public = not member.startswith("_") or (
            member == "__init__" and name not in NOT_CONSTRUCTED_BY_USERS
        )
        if is_public and inspect.isfunction(function) and function.__module__.startswith("governor"):
            names = {**EXPORTED, **{each.__name__: each for each in FOREIGN}}
            yield from typing.get_type_hints(function, localns=names).values()


def classes_in(annotation):
    if inspect.isclass(annotation):
        yield annotation
    for part in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from classes_in(part)


def test_every_type_in_a_public_signature_is_exported():
    # A protocol's sections are documented as its keys, and not as classes.
    annotations = [
        each for name, thing in EXPORTED.items() if name != "Protocol" for each in annotations_of(name, thing)
    ]
    ours = {
        kind for each in annotations for kind in classes_in(each) if kind.__module__.startswith("governor")
    }

    assert {governor.Planner, governor.Cost, governor.RunBlock} <= ours
    assert {kind for kind in ours if EXPORTED.get(kind.__name__) is not kind} == set()


def test_every_public_method_has_a_docstring():
    classes = (
        Governor,
        governor.Planner,
        governor.RunBlock,
        governor.Clock,
        governor.operations.AtomicOperation,
    )
    members = [(kind, name) for kind in classes for name in vars(kind) if not name.startswith("_")]
    methods = [(kind, name) for kind, name in members if inspect.isroutine(getattr(kind, name))]
    assert [name for kind, name in methods if not getattr(kind, name).__doc__] == []


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Planer"):
        governor.Planer  # noqa: B018


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_governor_closes_at_the_end_of_its_block_even_on_an_error(is_async, monkeypatch):
    monkeypatch.setattr("governor.telemetry.batch_queue.INTERVAL", 3600)

    def fail_inside_an_open_run(gov):
        gov.run(id="open").__enter__()
        gov.tool(lambda text: text).invoke("x")
        raise KeyError

    with pytest.raises(KeyError):
        if is_async:
            async with Governor(store="sqlite:///runs.db") as gov:
                fail_inside_an_open_run(gov)
        else:
            with Governor(store="sqlite:///runs.db") as gov:
                fail_inside_an_open_run(gov)

    assert len(open_store("sqlite:///runs.db").report("open").steps) == 1
