"""Runs a recording's plans again: the first, and each one that it was resumed with."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from langgraph.store.memory import InMemoryStore

from governor.engine.engine import Engine
from governor.errors import PlanFailed
from governor.util.drivers import ASYNC, SYNC, run_sync
from governor_langchain.plans.execution import MEMORY, TURN, execute


def is_plan(turn: Mapping[str, Any]) -> bool:
    return isinstance(turn.get("input"), dict) and TURN in turn["input"]


def play(engine: Engine, operations: Any, turns: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    outputs: dict[str, Any] = {}
    failed: PlanFailed | None = None
    for turn in turns:
        given, memory = turn["input"], InMemoryStore()
        if given["resumes"] and failed is None:
            continue  # It only waited for a person, or what was set has mended it.
        for key, value in given["memory"].items():
            memory.put(MEMORY, key, value)
        driver, resume = (
            ASYNC if turn["async"] else SYNC,
            failed.run_id if failed and given["resumes"] else None,
        )
        options: Any = {"memory": memory, "resume": resume, "rerun": given["rerun"] if resume else ()}
        going = execute(engine, driver, given[TURN], operations, given["inputs"], **options)
        try:
            outputs, failed = asyncio.run(going) if driver is ASYNC else run_sync(going), None
        except PlanFailed as error:
            failed = error
    if failed is not None:
        raise failed
    return outputs
