"""Where code is running: in which `gov.run` block, invocation and step, for each Governor."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry import trace

from governor.util.threads import after_fork

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.engine import Engine
    from governor.engine.invocation import Invocation
    from governor.engine.run_block import RunBlock


class Scope(NamedTuple):
    block: RunBlock | None = None
    invocation: Invocation | None = None
    attempt: Attempt | None = None
    labels: Mapping[str, str] = MappingProxyType({})
    """In a forked child: those of the run that its parent was in."""


SCOPES: ContextVar[Mapping[Engine, Scope]] = ContextVar("governor_scopes", default=MappingProxyType({}))


def _leave_runs(_: object) -> None:
    """A child cannot share its parent's ledger, so its calls are runs of their own, under the same labels."""
    SCOPES.set({engine: Scope(labels=_labels_of(scope)) for engine, scope in SCOPES.get().items()})


def _labels_of(scope: Scope) -> Mapping[str, str]:
    return (
        scope.invocation.run.labels
        if scope.invocation
        else scope.block._labels
        if scope.block
        else scope.labels
    )


after_fork(Scope, _leave_runs)


class Inside:
    """Makes a step, or else an invocation, the current one. Never keep it open across a `yield`."""

    __slots__ = ("_engine", "_scope", "_span", "_span_token", "_token")

    def __init__(self, invocation: Invocation, attempt: Attempt | None = None) -> None:
        self._engine = invocation.engine
        self._scope = Scope(invocation.block, invocation, attempt)
        root = invocation.run.span.live
        self._span = root if root is None or attempt is None else attempt.span

    def __enter__(self) -> None:
        self._token = SCOPES.set({**SCOPES.get(), self._engine: self._scope})
        if self._span is not None:
            self._span_token = otel_context.attach(trace.set_span_in_context(self._span))

    def __exit__(self, *exc_info: object) -> None:
        if self._span is not None:
            otel_context.detach(self._span_token)
        SCOPES.reset(self._token)
