"""Executes a recording's plans again: the first, and each one that it was resumed with."""

from collections.abc import Mapping, Sequence
from typing import Any

from governor.adapter import registry
from governor.engine.runtime import EngineRuntime
from governor.errors import PlanFailed
from governor.planning.execution.executor import DEFAULT_NAMESPACE, PLAN_KEY, execute
from governor.planning.host import PlanHost
from governor.util.drivers import Driver


def is_plan(turn: Mapping[str, Any]) -> bool:
    return isinstance(turn.get("input"), dict) and PLAN_KEY in turn["input"]


async def replay_plans(
    runtime: EngineRuntime, operations: Any, turns: Sequence[Mapping[str, Any]], driver: Driver
) -> dict[str, Any]:
    host: PlanHost = registry.primary().plan_host()
    outputs: dict[str, Any] = {}
    failed: PlanFailed | None = None
    for turn in turns:
        given = turn["input"]
        if given["resumes"] and failed is None:
            continue  # It only waited for a person, or a result that was set has fixed it.
        resume = failed.run_id if failed and given["resumes"] else None
        execution = execute(
            runtime,
            driver,
            given[PLAN_KEY],
            operations,
            given["inputs"],
            memory=host.temporary_memory(DEFAULT_NAMESPACE, given["memory"]),
            resume=resume,
            rerun=given["rerun"] if resume else (),
        )
        try:
            outputs, failed = (await execution).outputs, None
        except PlanFailed as error:
            failed = error
    if failed is not None:
        raise failed
    return outputs
