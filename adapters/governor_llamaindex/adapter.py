"""What the core can ask of this adapter. The rest is imported when something is first wrapped."""

from collections.abc import Mapping
from typing import Any

from governor.adapter import Adapter, Call, InvocationInfo, Runtime, ToolDescription

_PACKAGES = ("llama_index.", "workflows.workflow")


class LlamaIndexAdapter(Adapter):
    def accepts(self, target: Any) -> bool:
        if isinstance(target, list | tuple):
            return any(map(self.accepts, target))
        kind = target if isinstance(target, type) else type(target)
        return any(each.__module__.startswith(_PACKAGES) for each in kind.__mro__)

    def wrap(self, runtime: Runtime, target: Any) -> Any:
        from governor_llamaindex.versions import check_versions

        check_versions()
        from governor_llamaindex.wrap import wrap

        return wrap(runtime, target)

    def is_tool(self, thing: Any) -> bool:
        return self.accepts(thing) and hasattr(thing, "metadata") and callable(thing)

    def describe_tool(self, runtime: Runtime, tool: Any) -> ToolDescription:
        if not self.is_tool(tool):
            return super().describe_tool(runtime, tool)
        from governor_llamaindex.tool_call import describe

        return describe(tool)

    def tool_call(
        self, runtime: Runtime, info: InvocationInfo, name: str, args: Mapping[str, Any]
    ) -> Call | None:
        tool: Any = info.tools.get(name) or runtime.tools.get(name)
        if not self.is_tool(tool):
            return None
        from governor_llamaindex.tool_call import LlamaIndexToolCall

        return LlamaIndexToolCall(runtime, tool, (), args)
