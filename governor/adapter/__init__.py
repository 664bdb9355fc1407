"""The interface between the core and a framework. An adapter translates, and holds no policy.

An adapter presents each of its framework's calls as a `Call`, and passes it to a `Runtime`.
`tests/conformance/adapter` has a complete small adapter, and the suite that every adapter must pass.
"""

from governor.adapter.base import Adapter, MethodPatch, PrimaryAdapter
from governor.adapter.calls import (
    NOTHING,
    Call,
    ModelCall,
    Passage,
    PassageRole,
    Reply,
    RequestCall,
    RequestedCall,
    StateCall,
    StepSpec,
    StreamingCall,
    Upstream,
)
from governor.adapter.context import (
    InvocationHandle,
    InvocationInfo,
    PauseSignal,
    RunHandle,
    Scope,
    StepHandle,
    StopSignal,
    ThreadPast,
)
from governor.adapter.last_call import (
    LAST_CALL_NOTE,
    MIN_CUT_CHARACTERS,
    NO_ANSWER,
    cut_text,
    tool_result_text,
)
from governor.adapter.mcp import McpResult, McpTool
from governor.adapter.runtime import SANDBOX, SCOPES, STARTED_IN, Continuation, Runtime, Sandbox
from governor.adapter.tool_feedback import describe_argument_errors, mark_stale
from governor.adapter.versions import missing_attributes
from governor.budget.attachments import Attachment
from governor.budget.catalog import provider_of
from governor.budget.estimates import Prompt, PromptEstimator
from governor.budget.usage import Usage, extract_usage
from governor.failures.error_details import is_invalid_request
from governor.health.check_tools import ToolDescription
from governor.util.drivers import ASYNC, SYNC, Driver, Outcome, run_sync
from governor.util.threads import cached_property, start_daemon

__all__ = [
    "ASYNC",
    "LAST_CALL_NOTE",
    "MIN_CUT_CHARACTERS",
    "NOTHING",
    "NO_ANSWER",
    "SANDBOX",
    "SCOPES",
    "STARTED_IN",
    "SYNC",
    "Adapter",
    "Attachment",
    "Call",
    "Continuation",
    "Driver",
    "InvocationHandle",
    "InvocationInfo",
    "McpResult",
    "McpTool",
    "MethodPatch",
    "ModelCall",
    "Outcome",
    "Passage",
    "PassageRole",
    "PauseSignal",
    "PrimaryAdapter",
    "Prompt",
    "PromptEstimator",
    "Reply",
    "RequestCall",
    "RequestedCall",
    "RunHandle",
    "Runtime",
    "Sandbox",
    "Scope",
    "StateCall",
    "StepHandle",
    "StepSpec",
    "StopSignal",
    "StreamingCall",
    "ThreadPast",
    "ToolDescription",
    "Upstream",
    "Usage",
    "cached_property",
    "cut_text",
    "describe_argument_errors",
    "extract_usage",
    "is_invalid_request",
    "mark_stale",
    "missing_attributes",
    "provider_of",
    "run_sync",
    "start_daemon",
    "tool_result_text",
]
