"""One call to a governed function, as the pipeline sees it."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, cast

from governor.adapter import NOTHING, Call, InvocationInfo, StepHandle, StepSpec, mark_stale
from governor.contracts import ArgumentParser
from governor.engine.invocation import Invocation
from governor.engine.open_calls import OpenCall, count_differences
from governor.engine.runtime import EngineRuntime
from governor.errors import ProtocolError, ResumeConflict
from governor.functions import frameworks
from governor.functions.identity import caller_identity
from governor.functions.signature import FunctionSignature
from governor.records import Kind, StepStatus
from governor.util import typed_json
from governor.util.callbacks import call_async, call_sync
from governor.util.serialization import is_json, to_jsonable


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionDefinition:
    """What all calls to one function share."""

    runtime: EngineRuntime
    function: Callable[..., Any]
    name: str
    signature: FunctionSignature
    declared: StepSpec
    is_async: bool


class FunctionInvocation(InvocationInfo):
    def replay_input(self, invocation: Any, call: Any) -> dict[str, Any]:
        """A replay runs the application's own loop, which makes the call again."""
        return {"function": self.name}


class FunctionCall(Call):
    kind: Kind = "tool"
    is_function = True
    _is_edited = False
    _batch: str | None = None
    _report: str | None = None
    _invocation: Invocation

    def __init__(
        self,
        target: FunctionDefinition,
        args: Mapping[str, Any],
        passed: Mapping[str, Any] | None = None,
        as_called: Callable[[], Any] | None = None,
    ) -> None:
        """`as_called` makes the caller's own call. Without it, the protocol makes one, and `args` are JSON data."""
        self.target, self.name, self.declared = target, target.name, target.declared
        self.args, self.passed = dict(args), dict(passed or {})
        self.definition = lambda: target.signature.definition
        self._as_called, self._given = as_called, dict(args) if as_called else {}
        self._framework: Call = Call()  # type: ignore[abstract]

    def use_request(self, request: OpenCall | None, run_id: str | None) -> None:
        """Take what is known of it from the model's request."""
        requested, defaults = (request and request.call.args) or {}, self.target.signature.defaults
        # A framework passes the defaults too, and rules do not hold the model to those.
        for name in (self.args.keys() & defaults.keys()) - requested.keys():
            if _is_same(self.args[name], defaults[name]) and (request or defaults[name] is None):
                del self.args[name]
        if request is not None:
            self.call_id, self.requested_by = request.call.id, request.step
            is_as_requested = not count_differences(requested, to_jsonable(self.args))
            if is_as_requested and len(self.args) <= len(requested):
                self._batch = f"{run_id} {request.step}"

    # Executing

    def run(self) -> Any:
        if self.target.is_async:
            return call_sync(self._prepare(), self._invocation.loop)
        if inspect.iscoroutine(result := self._prepare()()):
            result.close()
            raise ProtocolError(
                f"{self.name} returned a coroutine, whose work would be done outside its step. "
                "Define it, and each decorator below gov.function, with `async def`."
            )
        return result

    async def arun(self) -> Any:
        if self.target.is_async:
            return await self._prepare()()
        return await call_async(self._prepare(), is_async=False)

    def _prepare(self) -> Callable[[], Any]:
        values = self._parse(self.args) if self.arguments is None else self.arguments.values
        is_unchanged = all(value is self._given.get(name, NOTHING) for name, value in values.items())
        if self._as_called is not None and is_unchanged and not self._is_edited:
            return self._as_called
        args, kwargs = self.target.signature.join({**values, **self.passed})
        return functools.partial(self.target.function, *args, **kwargs)

    def set_args(self, args: Mapping[str, Any]) -> None:
        super().set_args(args)
        self._is_edited = True

    def _parse(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        """The caller's own objects stay as they are. Values from a person or from the protocol get their types."""
        signature, given = self.target.signature, self._given
        return {
            name: (signature.coerce if value is given.get(name, NOTHING) else signature.convert)(name, value)
            for name, value in sent.items()
        }

    def control_flow_status(self, error: BaseException) -> StepStatus | None:
        return self._framework.control_flow_status(error) or frameworks.control_flow_status(error)

    # Its place in a run

    def invocation_info(self) -> InvocationInfo:
        return FunctionInvocation("invoke_workflow", self.name, self.args)

    def enter(self, parent: StepHandle | None) -> None:
        """Inside a step of a framework that has an adapter, it pauses and stops as that step does."""
        if parent is not None:
            outer = parent.call
            self._framework = outer._framework if isinstance(outer, FunctionCall) else outer
            self.namespace = outer.namespace

    def node_attempt(self) -> int:
        return self._framework.node_attempt()

    def may_be_retried(self) -> bool:
        return self._framework.may_be_retried()

    def batch(self) -> str | None:
        return self._batch

    def on_start(self, step: StepHandle) -> None:
        self._invocation = cast(Invocation, step.invocation)
        if self._as_called is None:
            self.enter(step.parent)
            self._inject_latest_contexts()
        self.on_end(step)

    def on_end(self, step: StepHandle) -> None:
        """Leave its contexts for a function that the protocol calls next."""
        run = self._invocation.run
        for value in self.passed.values() if run.protocol.called_tools else ():
            kind = value if isinstance(value, type) else type(value)
            run.contexts.update({each.__name__: value for each in kind.__mro__})

    def _inject_latest_contexts(self) -> None:
        """No framework makes this call, so it gets the run's latest context of each class that it takes."""
        contexts = self._invocation.run.contexts
        self.passed = {
            name: contexts.get(kind) for name, kind in self.target.signature.passed_through.items()
        }
        if (owner := self.passed.get("cls")) is not None and not isinstance(owner, type):
            self.passed["cls"] = type(owner)

    # Reading

    def argument_parser(self) -> ArgumentParser:
        return ArgumentParser(self._parse, defaults=self.target.signature.defaults)

    def schema_violation(self) -> str | None:
        return self.target.signature.violation(self.sent_args, self.passed)

    def caller_identity(self, labels: Mapping[str, str], *, across_threads: bool) -> Any:
        return caller_identity(self.target.function, self.passed)

    def value(self, result: Any) -> Any:
        return result.return_value if frameworks.has_return_value(result) else result

    def text(self, result: Any) -> str:
        return _as_text(mcp.content if (mcp := self.mcp_result(result)) else self.value(result))

    def error_in(self, result: Any) -> str | None:
        return self._report if result is self._report else None

    def dump_result(self, result: Any) -> Any:
        if is_json(result):
            return {"value": to_jsonable(result)}
        try:
            return {"typed": typed_json.dump(result)}
        except (typed_json.Unserializable, RecursionError):
            return NOTHING

    def load_result(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        result = typed_json.load(data["typed"]) if "typed" in data else to_jsonable(data["value"])
        if stale_seconds is None:
            return result
        value = mcp.value() if (mcp := self.mcp_result(result)) else self.value(result)
        return _as_text(mark_stale(value, stale_seconds))

    # Replacing its result

    def error_result(self, content: Mapping[str, Any]) -> Any:
        """It is JSON text, which any framework can send to a model."""
        self._report = _as_text(content)
        return self._report

    def result_of(self, value: Any) -> Any:
        return to_jsonable(value) if is_json(value) else value  # A copy, since the caller may change it.

    def with_value(self, result: Any, value: Any) -> Any:
        return _as_text(value) if isinstance(result, str) else value

    def with_note(self, result: Any, note: str) -> Any:
        if frameworks.has_return_value(result):
            return dataclasses.replace(result, return_value=f"{note}\n{self.text(result)}")
        return f"{note}\n{self.text(result)}"

    def fallback_call(self, step: StepHandle, target: str, args: Mapping[str, Any] | None) -> Call | None:
        runtime, given = self.target.runtime, self.sent_args if args is None else args
        if (function := runtime.functions.get(target)) is not None:
            call = function.call_with(given)
            call.call_id = self.call_id
            return call
        if (found := runtime.tool_call(step.invocation.info, target, given)) is None:
            runtime.warn_once(f"use_tool names {target!r}, which is not one of the governed tools.")
        return found

    # Leaving through the framework

    def stop_error(self, step: StepHandle) -> BaseException:
        return self._framework.stop_error(step)

    def conflict_error(self, conflict: ResumeConflict) -> BaseException:
        return self._framework.conflict_error(conflict)

    def pause_error(self, questions: Mapping[str, Any]) -> BaseException:
        return self._framework.pause_error(questions)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=to_jsonable)


def _is_same(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and is_json(value) and bool(value == default))
