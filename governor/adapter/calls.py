"""A call, as an adapter presents it to the pipeline. Only the abstract methods are required."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from governor.adapter.context import InvocationInfo, PauseSignal, Scope, StepHandle, StopSignal
from governor.adapter.mcp import McpResult, McpTool
from governor.budget.estimates import Prompt, PromptEstimator
from governor.budget.prices import Usage
from governor.contracts import ArgumentParser, Arguments, Contract
from governor.errors import ProtocolError, ResumeConflict, RunStopped
from governor.failures.classify import classify_error
from governor.protocol.model import StepConfig
from governor.records import Kind, StepStatus
from governor.util.hashing import StateHasher
from governor.util.serialization import Payload, is_json, to_jsonable

NOTHING: Any = object()
"""Returned where a call cannot produce the result that is asked of it. `None` is a valid result."""


@dataclass(frozen=True, slots=True)
class StepSpec:
    """What the application's code declares about a node or a tool, in addition to the protocol."""

    input: Contract | None = None
    output: Contract | None = None
    idempotent: bool = False
    config: StepConfig | None = field(default=None, hash=False)
    """Protocol keys that apply even with no protocol. The protocol's own entry overrides them."""
    read_only: bool | None = None
    """It is only recorded, and does not make the call idempotent."""


@dataclass(slots=True)
class Upstream:
    """The earlier steps that a step depends on. The methods are called on the recorder's thread."""

    data: Sequence[str] = ()
    """The steps whose output it was given."""
    control: Sequence[str] = ()
    """The steps that only caused it to run."""
    complete: bool = False
    """If there are none, the step that happened to end before it is still no edge."""
    reads: Collection[str] | None = None
    """The keys of its input that it has read so far, where those are tracked."""
    partial: bool = False
    """It was also given data of unknown origin, so the step that ended before it is an edge as well."""

    def find(self, read_count: int | None = None) -> tuple[Sequence[str], Sequence[str]]:
        """`data` and `control`, for all its reads or only the first `read_count`."""
        return self.data, self.control

    def publish(self, step_id: str) -> None:
        """The step has finished, so later steps may depend on it."""


PassageRole = Literal["user", "inherited", "message", "prompt", "result", "edit"]


class Passage(NamedTuple):
    """The text of a message that is not a model's reply, for the rules on where data came from."""

    role: PassageRole
    """A message in the user's role is `user` if the caller gave it, `inherited` if the thread had it when the
    invocation began, and otherwise only a `message`, which a model may have written. A system message is `prompt`.
    An `edit` holds the arguments of a call as a person has left them.
    """
    content: Any
    tool: str | None = None
    args: Any = None
    """With `tool`, the call that a `result` answers, as far as that is known. For an `edit`, a list of the
    arguments that it may have replaced."""
    failed: bool = False
    call_id: str | None = None


class RequestedCall(NamedTuple):
    """A tool call as a model wrote it."""

    id: str | None
    name: str
    args: Any
    """`None` if they cannot be parsed."""


class Call:  # Not an ABC, whose isinstance is slow.
    kind: Kind
    name: str
    args: Any
    """What rules see: a node's input, or a tool's arguments without the injected ones.

    Where a rule reads them, they become those that the tool will really get before the first such rule runs.
    """
    arguments: Arguments | None = None
    """Set at that point. The tool must then be run with its `values`."""
    alias: str | None = None
    """A node's other name, which is used if the protocol knows only that one."""
    declared = StepSpec()
    call_id: str | None = None
    """The id under which a model requested it."""
    requested_by: str | None = None
    """The model step that requested it, if that is known otherwise than by `call_id`."""
    namespace = ""
    """Where in a graph the call is made. It must be the same after a resume."""
    observed = False
    """Made by the user's own code: it can be metered and refused, but not retried, changed or replaced."""
    streamed = False
    repeatable = True
    """False once part of its output has reached the caller."""
    awaits_reader = False
    """An observed stream that nobody has started to read, and that may outlast the step around it."""
    closes_history = False
    """It only answers tool calls, so it runs even after a stop."""
    journaled = True
    """False where something other than the journal ensures that the call is not made twice."""
    is_function = False
    """It is to a function that `gov.function` has wrapped, which no adapter is needed for."""
    role = ""
    """Tells apart calls of one name that have different jobs, and so different baselines."""
    origins: Mapping[str, tuple[str, ...]] | None = None
    """Where each argument came from, if that is known and need not be traced."""
    unknown_tool_result: Any = None
    """For a call to a tool that does not exist: the framework's own answer."""
    rejection: str | None = None
    """Why the framework has already refused it, if it has."""
    definition: Callable[[], Mapping[str, Any]] | None = None
    """Returns a tool's `description` and `parameters`, as a model is shown them."""
    how_to_pause: str | None = None
    """What to tell the developer if it needs a person and its invocation cannot pause, unless it is in a graph."""
    remote = False
    """The definition comes from a server, and so can change while the application runs."""
    mcp_tool: McpTool | None = None
    """For a tool of an MCP server: `McpTool.of(definition)`."""

    # Executing

    @abstractmethod
    def run(self) -> Any: ...

    @abstractmethod
    async def arun(self) -> Any: ...

    def control_flow_status(self, error: BaseException) -> StepStatus | None:
        """The step's status if `error` is control flow, such as a pause, and `None` if it is a failure."""
        if isinstance(error, ResumeConflict):
            return "cancelled"
        if isinstance(error, RunStopped):
            return "cancelled" if isinstance(error, StopSignal) else None
        if isinstance(error, PauseSignal):
            return "interrupted"
        return None if isinstance(error, Exception) and not isinstance(error, ProtocolError) else "cancelled"

    def failure_code(self, error: BaseException) -> str:
        return getattr(error, "recorded_code", None) or classify_error(error)

    # Finding its place in a run

    def find_scope(self) -> Scope | None:
        """Where the call is made, if the framework knows more than the context variables do."""
        return None

    def invocation_info(self) -> InvocationInfo:
        """For a call that is made outside any invocation, and so is one of its own."""
        return InvocationInfo("invoke_workflow", self.name, self.args)

    def position(self, *, outermost: bool) -> str | None:
        """As `namespace`, but the same even if a crash has lost the last checkpoint. `None` if there is no such name.

        Unless it is the `outermost` step, it need only be unique within the steps around it.
        """
        return None

    def node_attempt(self) -> int:
        """Which of the framework's own attempts at a node it is made in."""
        return 1

    def may_be_retried(self) -> bool:
        """Whether the framework has a retry policy of its own for that node."""
        return False

    def on_start(self, step: StepHandle) -> Upstream | None:
        """An attempt starts. Returns its sources, or `None` to have them derived from the conversation."""
        return None

    def on_end(self, step: StepHandle) -> None:
        """An attempt has ended, in whatever way."""

    # Where its data came from

    @property
    def thread(self) -> str | None:
        """The saved thread that it is made on. A subagent's need not be that of the invocation."""
        return None

    def batch(self) -> str | None:
        """A name that the tool calls of one reply share, also after a resume, if this is known to be one of them."""
        return None

    def new_passages(self, step: StepHandle, prompt: Prompt | None) -> Iterable[Passage]:
        """What it is given of a conversation. What an earlier step of the invocation got may be left out."""
        return ()

    def passages_in(self, result: Any) -> Iterable[Passage]:
        """The messages in the user's role that a result adds to the conversation."""
        return ()

    # Reading its arguments and results

    @property
    def sent_args(self) -> Any:
        """The arguments before any parsing. Whatever is stored about a call is keyed by these."""
        return self.args if self.arguments is None else self.arguments.sent

    @property
    def defaulted(self) -> frozenset[str]:
        """The arguments that were not sent, and so come from defaults. `order.id` names a nested one."""
        paths = self.arguments.view.defaulted if self.arguments else ()
        return frozenset(".".join(map(str, path)) for path in paths)

    def supplied_args(self, names: Collection[str] = ()) -> Any:
        """`args` without the defaulted ones. An argument with aliases goes by whichever are in `names`."""
        return self.args if self.arguments is None else self.arguments.view.supplied(names)

    def argument_parser(self) -> ArgumentParser | None:
        """How the tool parses `sent_args`, or `None` if it gets them as they are."""
        return None

    def schema_violation(self) -> str | None:
        """How the arguments break the schema that the tool itself declares."""
        return None

    def caller_identity(self, labels: Mapping[str, str], *, across_threads: bool) -> Any:
        """Whatever, apart from the arguments, says on whose behalf the call is made. Part of a cache key."""
        return None

    def value(self, result: Any) -> Any:
        """The data in a result."""
        return result

    def mcp_result(self, result: Any) -> McpResult | None:
        """A tool's result as an MCP server sent it. Rules then read that, and not `value`.

        It need only be overridden where the framework has taken the `CallToolResult` apart.
        """
        return McpResult.of(self.value(result))

    def text(self, result: Any) -> str:
        """A result as a model would read it."""
        return str(self.value(result))

    def message_text(self, result: Any) -> str | None:
        """The string in a tool's good result that later messages will hold, if it exists already."""
        return None

    def error_in(self, result: Any) -> str | None:
        """The error that a tool's result reports."""
        return None

    def dump_result(self, result: Any) -> Any:
        """A result as JSON data for the journal and the cache, or `NOTHING`."""
        return {"value": to_jsonable(result)} if is_json(result) else NOTHING

    def load_result(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        return to_jsonable(data["value"])

    def reuse_result(self, result: Any, call_id: str | None) -> Any:
        """The recorded result of an equal call that had `call_id`, as an answer to this one."""
        return result

    # Replacing its result. Each may return NOTHING.

    def error_result(self, content: Mapping[str, Any]) -> Any:
        """A result that reports a failure to the model."""
        return NOTHING

    def result_of(self, value: Any) -> Any:
        """A result that carries `value`."""
        return NOTHING

    def with_value(self, result: Any, value: Any) -> Any:
        """A result like `result` that carries `value` instead."""
        return self.result_of(value)

    def with_note(self, result: Any, note: str) -> Any:
        """The result with a note to the model before it, if it goes to a model."""
        return result

    def skipped_result(self) -> Any:
        """A result that lets the run continue as if the call had done nothing."""
        return NOTHING

    def final_result(self, step: StepHandle, reason: str, *, finish: bool) -> Any:
        """A result that ends an agent after a stop, where the invocation does not repair the history."""
        return NOTHING

    # Changing the call

    def set_args(self, args: Mapping[str, Any]) -> None:
        """Use the arguments that a person has edited."""
        self.args, self.arguments = dict(args), None

    def use_arguments(self, arguments: Arguments) -> None:
        self.args, self.arguments = arguments.view.data, arguments

    def fallback_call(self, step: StepHandle, target: str, args: Mapping[str, Any] | None) -> Call | None:
        """A call to the tool or model `target`, whose result can replace this one's."""
        return None

    # Leaving through the framework

    def stop_error(self, step: StepHandle) -> BaseException:
        """The exception that carries a stop out of the framework."""
        return StopSignal(step.invocation.run)

    def conflict_error(self, conflict: ResumeConflict) -> BaseException:
        """The exception that ends the invocation with nothing more written to its thread."""
        return conflict

    def pause_error(self, questions: Mapping[str, Any]) -> BaseException:
        """The exception that pauses the invocation with these questions, by id."""
        return PauseSignal(questions)


class StateCall(Call):
    """A call whose input and output are too large to hash whole at each step, such as a graph's state."""

    @abstractmethod
    def hash_input(self, hasher: StateHasher) -> Payload: ...

    @abstractmethod
    def hash_output(self, hasher: StateHasher, result: Any) -> Payload: ...


class StreamingCall(Call):
    """A call that `Runtime.stream` can make."""

    @abstractmethod
    def chunks(self) -> Iterator[Any]: ...

    @abstractmethod
    def achunks(self) -> AsyncIterator[Any]: ...

    @abstractmethod
    def join_chunks(self, chunks: list[Any]) -> Any:
        """The result that the chunks add up to."""

    def on_abandoned(self, chunks: list[Any]) -> None:
        """The stream has ended with an error, or was closed, after these chunks."""

    def as_chunk(self, result: Any) -> Any:
        """A replacement result as one chunk."""
        return result


@dataclass(slots=True)
class Reply:
    """The metadata of a model's reply."""

    usage: Usage | None
    model: str | None = None
    truncated: bool = False
    free: bool = False
    """Served from the application's own cache."""
    malformed: str | None = None
    """Why it cannot be parsed."""
    answer: tuple[str, str] | None = None
    """For an agent's structured answer, which it may ask for again: the schema's name and the answer's hash."""
    calls_tools: bool = False
    unlimited_output: int = 0
    """Output that was counted apart from the completion, and that the limit may not cover, as on xAI."""
    pending: bool = False
    """Its cost is unknown, as when the provider has only queued the request."""
    output: bytes | None = None
    """What was seen of the output, where `usage` is missing or does not cover it."""


class ModelCall(Call):
    kind: Kind = "model"
    provider: str | None = None
    model: str | None = None
    is_request = False
    """Its limit is set in the request itself, and is left out again if the server rejects it."""
    needs_price = True
    """Under a cap in USD, it is refused if its model has no price."""
    streams = False
    address = ""
    """With `model`, what tells one deployment from another."""
    billed_by: str | None = None
    """The provider that the request's address belongs to, if that is known."""
    embeds = False
    """It costs money and tokens, but is no turn of a conversation."""
    sends_request = False
    """A `RequestCall` is expected inside it, and will be held and clamped in its place."""
    tier: str | None = None
    billed_as = frozenset({"cache_write"})
    """The fields of `Usage` with rates of their own that it may be billed under."""
    web_searches = 0
    max_tokens: int | None = None
    """The limit on output that the call sets itself."""
    min_tokens = 1
    """The lowest limit that is valid."""
    model_max_output_tokens: int | None = None
    choices = 1
    sdk_retries = 0
    """The retries that the provider's SDK would have made, and that the pipeline makes instead."""
    clampable = False
    """The adapter applies `clamp` to the request."""
    has_reply_ids = False
    """`reply_ids_in` and `requests_in` give all its edges, so `requested_calls` and `answered_calls` are not asked."""
    is_last = False
    """It comes from `last_call`, or is the fallback of one that does."""

    # The guards set these three before each attempt, and the adapter applies them.
    clamp: int | None = None
    """The limit on output to send."""
    needs_usage = False
    """A stream must report its usage."""
    hidden_tools: Collection[str] = ()
    """Tools to leave out of the request."""

    @property
    def extras(self) -> Mapping[str, Any]:
        """What shapes the reply beside the messages, such as `tools` and an output schema. A replay compares it."""
        return {}

    @abstractmethod
    def measure_prompt(self, estimator: PromptEstimator) -> Prompt: ...

    @abstractmethod
    def parse_reply(self, result: Any) -> Reply: ...

    def reply_in(self, error: BaseException) -> Reply | None:
        """The reply that an error carries, or what had been seen of it before the error."""
        return None

    def is_on_stack(self) -> bool:
        """For an observed call: whether the code that is running now was called by it."""
        return False

    def optional_tools(self) -> Sequence[str]:
        """The names of the tools that can be left out of the request."""
        return ()

    def reply_ids_in(self, prompt: Prompt) -> Iterable[str]:
        """The ids of the model replies that are new in the prompt."""
        return ()

    def requests_in(self, result: Any) -> tuple[str, Iterable[str]] | None:
        """A reply's id, and the ids and names of the tool calls that it requests."""
        return None

    def requested_calls(self) -> Sequence[RequestedCall]:
        """The tool calls in what has arrived of its reply, for the tools that are not told a call's id."""
        return ()

    def answered_calls(self, prompt: Prompt | None) -> Iterable[RequestedCall]:
        """The tool calls whose results are new in the prompt, or else recent, where its replies have no ids."""
        return ()

    def tool_call_reply(self, tool: str, args: Mapping[str, Any]) -> Any:
        """A reply that calls `tool`, or `NOTHING`."""
        return NOTHING

    @property
    def last_call_has_extras(self) -> bool:
        """False if all that it sends beside its messages is tools, which `last_call` leaves out."""
        return True

    def last_call(self, share: float) -> ModelCall | None:
        """A call that offers no tools and asks for the answer, with tool results cut to leave `share` of the prompt.

        `None` if there can be none, or if a share below 1 cannot make it any shorter.
        """
        return None


class RequestCall(ModelCall):
    """One request to a provider's API, for `Runtime.request`. Its client sends it, so it is observed."""

    observed = is_request = True
    needs_price = False  # A program that calls an SDK itself has never needed one.
    keeps_response = False
    """Set before it is admitted, if `dump_response` will be called."""

    def has_response(self, error: BaseException | None) -> bool:
        """Whether its client was given a response, and not the `error` that its step ended with."""
        return error is None

    def dump_response(self, redact: Callable[[str], str]) -> Any:
        """That response as JSON data for a recording, or `NOTHING`."""
        return NOTHING

    def load_response(self, data: Any) -> Any:
        """The result with which a step that is answered from a recording ends, so that nothing is sent."""
        raise NotImplementedError

    def run(self) -> Any:
        raise NotImplementedError("a request is sent by its client")

    async def arun(self) -> Any:
        return self.run()
