"""Checks that the installed LangChain and LangGraph have the private parts that `compat` uses."""

import re
from importlib import metadata

from governor.adapter import missing_attributes
from governor.errors import ProtocolError

FRAMEWORKS = ("langchain", "langchain-core", "langgraph")
PRIVATE_PARTS = {
    "langchain.chat_models.base:_ConfigurableModel": "_model",
    "langchain_core.language_models:BaseChatModel": (
        "_get_ls_params _generate _should_stream _combine_llm_outputs _resolve_model_profile _serialized"
    ),
    "langchain_core.tools:BaseTool": "_injected_args_keys _run _arun _to_args_and_kwargs",
    "langchain_core.tools.base": "_is_injected_arg_type get_all_basemodel_annotations",
    "langchain_core.tracers.event_stream": "_AstreamEventsCallbackHandler",
    "langgraph._internal._config": "ensure_config",
    "langgraph._internal._constants": (
        "CONFIG_KEY_CHECKPOINTER CONFIG_KEY_READ CONFIG_KEY_RESUMING CONFIG_KEY_RUNTIME CONFIG_KEY_SCRATCHPAD "
        "CONFIG_KEY_CALL CONFIG_KEY_SEND CONFIG_KEY_TASK_ID NS_END NS_SEP PUSH TASKS"
    ),
    "langgraph._internal._runnable": "RunnableCallable RunnableSeq",
    "langgraph._internal._scratchpad:PregelScratchpad": "get_null_resume interrupt_counter",
    "langgraph.graph._branch:BranchSpec": "_finish",
    "langgraph.prebuilt:ToolNode": "_execute_tool_sync _execute_tool_async _inject_tool_args _func _afunc",
    "langgraph.pregel._algo": "LazyAtomicCounter",
}


def check_versions() -> None:
    """Raises `ProtocolError` if a part is missing. It needs none of them itself, so it runs before their import."""
    missing = missing_attributes(PRIVATE_PARTS)
    if missing:
        installed = ", ".join(f"{name} {metadata.version(name)}" for name in FRAMEWORKS)
        required = metadata.requires("langgraph-governor") or ()
        supported = " ".join(f'"{each}"' for each in required if re.split("[<>]", each)[0] in FRAMEWORKS)
        raise ProtocolError(
            f"Governor cannot govern calls with {installed}, which lack {', '.join(missing)}. "
            f"Upgrade Governor, or install earlier versions in the range that it supports: {supported}."
        )
