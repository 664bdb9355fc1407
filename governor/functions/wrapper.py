"""Makes the function that `gov.function` returns, and finds the run that each call to it belongs to."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, cast

from governor.adapter import (
    ASYNC,
    SCOPES,
    STARTED_IN,
    SYNC,
    Driver,
    Outcome,
    Runtime,
    Scope,
    StepSpec,
    ToolDescription,
    run_sync,
)
from governor.engine.invocation import Invocation, has_ended
from governor.engine.open_calls import OpenCall
from governor.engine.run import Run
from governor.engine.runtime import FUNCTION_ATTRIBUTE, NO_SCOPE, EngineRuntime
from governor.errors import ProtocolError
from governor.functions.call import FunctionCall, FunctionDefinition
from governor.functions.frameworks import call_id_in
from governor.functions.rejected import RejectedCall
from governor.functions.signature import FunctionSignature
from governor.functions.unenforced import unenforced_rules

_WRAPPED_HERE: ContextVar[Mapping[tuple[int, str], "weakref.ref[GovernedFunction]"]] = ContextVar(
    "governor_functions", default=MappingProxyType({})
)
"""By Governor and name, the function that this thread or task has wrapped last."""


def govern_function(runtime: EngineRuntime, function: Any, declared: StepSpec, depth: int = 1) -> Any:
    """`depth` is how far up the stack the application is. Raises `ProtocolError` for what cannot be a tool."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(govern_function(runtime, function.__func__, declared, depth + 1))
    if (earlier := governed_by(runtime, function)) is not None:
        if declared == StepSpec():
            return function
        raise ProtocolError(
            f"{earlier.target.name} is already governed. Give its options in one gov.function."
        )
    governed = GovernedFunction(_define(runtime, function, declared))
    for warning in unenforced_rules(governed.target):
        runtime.engine.warn_once(warning, depth + 1)
    governed.register()
    return governed.wrapper()


def governed_by(runtime: EngineRuntime, function: Any) -> "GovernedFunction | None":
    found = getattr(function, FUNCTION_ATTRIBUTE, None)
    return found if isinstance(found, GovernedFunction) and found.target.runtime is runtime else None


def _define(runtime: EngineRuntime, function: Any, declared: StepSpec) -> FunctionDefinition:
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    if not inspect.isroutine(inspect.unwrap(inner) if callable(inner) else inner):
        raise ProtocolError(
            f"gov.function takes a function or a method, not a {type(inner).__name__}. "
            "Put it below your framework's own decorator, so that it is applied first."
        )
    name = getattr(function, "__name__", None) or inner.__name__
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise ProtocolError(
            f"{name} is a generator, so it has no one result to check. Have it return a list."
        )
    try:
        signature = FunctionSignature(function)
    except ValueError:
        raise ProtocolError(f"{name} has no signature. Call it from a function of your own.") from None
    return FunctionDefinition(
        runtime, function, name, signature, declared, inspect.iscoroutinefunction(inner)
    )


class GovernedFunction:
    def __init__(self, target: FunctionDefinition) -> None:
        self.target, self.name, self.declared = target, target.name, target.declared
        self.runtime: Runtime = target.runtime
        self._key = id(target.runtime), target.name

    def __getstate__(self) -> dict[str, Any]:
        return {"target": self.target}

    def __setstate__(self, state: dict[str, Any]) -> None:
        GovernedFunction.__init__(self, state["target"])
        self.register()

    def register(self) -> None:
        self.target.runtime.add_function(self)
        alive = {key: each for key, each in _WRAPPED_HERE.get().items() if each() is not None}
        _WRAPPED_HERE.set({**alive, self._key: weakref.ref(self)})

    def wrapper(self) -> Callable[..., Any]:
        function: Any = self.target.function

        def call(*args: Any, **kwargs: Any) -> Any:
            if self._has_step():
                return function(*args, **kwargs)
            return run_sync(self._take_step(args, kwargs, SYNC)).unwrap()

        async def acall(*args: Any, **kwargs: Any) -> Any:
            if self._has_step():
                return await function(*args, **kwargs)
            return (await self._take_step(args, kwargs, ASYNC)).unwrap()

        inner = self.target.signature.inner
        wrapper: Any = functools.update_wrapper(acall if self.target.is_async else call, inner)
        if function is not inner:  # a partial
            wrapper.__signature__ = signature = inspect.signature(function)
            kept = {*signature.parameters, "return"}
            wrapper.__annotations__ = {
                name: each for name, each in wrapper.__annotations__.items() if name in kept
            }
        wrapper.__name__ = self.target.name
        setattr(wrapper, FUNCTION_ATTRIBUTE, self)
        return cast(Callable[..., Any], wrapper)

    def call_with(self, args: Mapping[str, Any]) -> FunctionCall:
        """A call that the protocol makes. A server may wrap a function of this name for each of its users."""
        found = _WRAPPED_HERE.get().get(self._key)
        return FunctionCall(((found and found()) or self).target, args)

    def rejected_call(self, request: OpenCall) -> RejectedCall | None:
        """`None` if the request fits the signature. One that cannot be parsed is a failure of the model's step."""
        args = request.call.args
        violation = None if args is None else self.target.signature.request_violation(args)
        return RejectedCall(request, violation) if violation else None

    def describe(self, function: Any) -> ToolDescription:
        """`function` is the wrapper, which may have been bound to an object."""
        target = self.target
        raw = (
            functools.partial(target.function, function.__self__)
            if inspect.ismethod(function)
            else target.function
        )

        def probe(args: Mapping[str, Any]) -> Any:
            values = {name: target.signature.convert(name, value) for name, value in args.items()}
            return raw(**values)

        return ToolDescription(target.name, target.signature.definition, self.declared.idempotent, probe)

    def _has_step(self) -> bool:
        """Whether an adapter has already made this call a step, as that of a tool that was built from it."""
        step = SCOPES.get().get(self.target.runtime, NO_SCOPE).step
        if step is None or isinstance(outer := step.call, FunctionCall):
            return False
        own, applied = self.declared, outer.declared
        has_contracts = own.input in (None, applied.input) and own.output in (None, applied.output)
        return (outer.kind, outer.name) == ("tool", self.target.name) and has_contracts

    async def _take_step(self, args: tuple[Any, ...], kwargs: dict[str, Any], driver: Driver) -> Outcome:
        target, runtime = self.target, self.target.runtime
        scope = SCOPES.get().get(runtime, NO_SCOPE)
        self._check_scope(scope)
        as_called = functools.partial(target.function, *args, **kwargs)
        call = FunctionCall(target, *target.signature.split(args, kwargs), as_called)
        call.enter(scope.step)
        run = runtime.open_run(scope)
        call.use_request(self._find_request(run, call) if run else None, run.id if run else None)
        outcome = await runtime.step(call, driver)
        # With no step around it, the end of its own invocation has raised the stop.
        if scope.step is not None and (stop := scope.step.invocation.run.stop) and not stop.finish:
            return Outcome(error=outcome.error or call.stop_error(scope.step))
        return outcome

    def _find_request(self, run: Run, call: FunctionCall) -> OpenCall | None:
        call_id = next(filter(None, map(call_id_in, call.passed.values())), None)
        run.note_arriving_calls(has_args=bool(call.args))
        return run.lineage.open_calls.take(self.name, call.args, call_id, self.runtime.functions)

    def _check_scope(self, scope: Scope) -> None:
        """Outside a run, a call is a run of its own, in which no earlier call counts."""
        name, runtime = self.target.name, self.target.runtime
        if runtime.is_in_run(scope):
            return
        for owner, place in STARTED_IN.get(threading.current_thread(), ()):
            found = place()
            started = Scope(found.block, found) if isinstance(found, Invocation) else Scope(found)
            if owner is runtime and found is not None and not has_ended(started):
                raise ProtocolError(
                    f"{name} was not run: its thread was started inside a run but is outside it, so the run's "
                    "limits would not apply. Use a ThreadPoolExecutor, or start the thread as "
                    "Thread(target=contextvars.copy_context().run, args=[work])."
                )
        if runtime.has_protocol:
            runtime.warn_once(
                f"{name} is called outside a run, so each call is a run of its own: its limits start again, and "
                "the model's calls are not capped. Run the agent inside `with gov.run():`."
            )
