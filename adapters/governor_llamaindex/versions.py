"""Checks that the installed LlamaIndex has the private parts that `compat` uses."""

import functools
from importlib import metadata

from governor.adapter import missing_attributes
from governor.errors import ProtocolError

_DISTRIBUTIONS = ("llama-index-core", "llama-index-workflows")
PRIVATE_PARTS = {
    "llama_index.core.base.llms.types": "ToolCallBlock",
    "workflows:Workflow": "_get_steps _step_functions",
    "workflows:Context": "get_step_context",
    "workflows.context.external_context:ExternalContext": "_state _tick_log _execute_task",
    "workflows.context.pre_context:PreContext": "init_snapshot",
    "workflows.decorators:StepConfig": "is_fan_out",
    "workflows.runtime.types.results": "StepWorkerStateContextVar AddWaiter DeleteWaiter DeleteCollectedEvent",
    "workflows.runtime.types.ticks": "TickStepResult",
    "workflows.runtime.types.results:StepWorkerContext": "event sends retry returns",
    "workflows.runtime.types.results:StepWorkerState": "work_item_id collected_waiters collected_events",
}


@functools.cache
def check_versions() -> None:
    """Raises `ProtocolError` if a part is missing. It needs none of them itself, so it runs before their import."""
    if missing := missing_attributes(PRIVATE_PARTS):
        installed = [each for each in metadata.distributions() if each.name in _DISTRIBUTIONS]
        versions = " and ".join(sorted(f"{each.name} {each.version}" for each in installed))
        raise ProtocolError(
            f"Governor cannot govern calls with {versions}, as it needs {', '.join(missing)}. "
            'Install the versions that it supports: pip install "langgraph-governor[llamaindex]".'
        )
