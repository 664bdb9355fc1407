"""A process has one Governor for all the copies that it loads of one, or of equal ones."""

import importlib
import os
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import MappingProxyType, ModuleType
from typing import Any, Protocol
from weakref import WeakValueDictionary

from governor.engine.runtime import EngineRuntime
from governor.live_protocol.sources import WatchedFile
from governor.pickling.attachments import dump_attachments, load_attachments
from governor.pickling.snapshot import GovernorOrigin, GovernorSnapshot
from governor.stores.reference import StoreReference, configured_url
from governor.util.threads import after_fork

MAX_KEPT = 8


class RuntimeOwner(Protocol):
    """A `Governor`."""

    _runtime: EngineRuntime
    _origin: GovernorOrigin


class GovernorRegistry:
    def __init__(self) -> None:
        self.by_id: WeakValueDictionary[str, RuntimeOwner] = WeakValueDictionary()
        self.loaded: WeakValueDictionary[Hashable, RuntimeOwner] = WeakValueDictionary()
        """Those made from pickles, by their settings, since a program may make an equal Governor for each task."""
        self._recent: deque[RuntimeOwner] = deque(maxlen=MAX_KEPT)
        self._reset()
        after_fork(self, GovernorRegistry._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()

    def add(self, governor: RuntimeOwner) -> None:
        self.by_id[governor._origin.id] = governor

    def stores(self) -> list[Any]:
        """The URLs and clients of all. Another thread may be adding one."""
        return [each._origin.store for ref in self.by_id.valuerefs() if (each := ref()) is not None]

    def keep(self, governor: RuntimeOwner) -> None:
        """A worker may drop each copy before it loads the next, which should find the same connections."""
        with self.lock:
            if governor not in self._recent:
                self._recent.append(governor)


GOVERNORS = GovernorRegistry()
_IN_PROGRESS: ContextVar[Mapping[str, RuntimeOwner]] = ContextVar(
    "governor_pickling", default=MappingProxyType({})
)
"""Those whose attachments are being pickled or loaded. An attachment may refer to its own Governor."""


def reduce(governor: RuntimeOwner, create: Callable[..., RuntimeOwner]) -> tuple[Any, ...]:
    """The result of `__reduce__`. `create` is the constructor."""
    origin, runtime = governor._origin, governor._runtime
    if origin.id in _IN_PROGRESS.get():
        return _in_progress, (origin.id,)
    with _working_on(origin.id, governor):
        attachments = dump_attachments(runtime)
    store = StoreReference.of(runtime.engine.store, origin.store)
    _warn_of_omissions(governor, store)
    GOVERNORS.keep(governor)
    current = runtime.engine.policies.current
    return _restore, (
        create,
        GovernorSnapshot(
            origin.id,
            origin.pid,
            current.config if current.exists else None,
            _source_of(governor),
            store,
            runtime.sees_requests,
            _variable_of(governor),
            frozenset(runtime.load_hooks),
            attachments,
        ),
    )


def _warn_of_omissions(governor: RuntimeOwner, store: StoreReference) -> None:
    health, local = governor._runtime.engine.health, governor._origin.local_options
    omitted = [f"its {name}, and uses the default" for name in local]
    if health.listings or health.probes:
        omitted.append("the probes and listings of check_tools")
    if store.url is None and store.find_in([configured_url()]) is None:
        omitted.append(
            f"the password or client for {store.name}, and needs that store's URL in GOVERNOR_STORE"
        )
    for what in omitted:
        warnings.warn(
            f"In another process, a copy of this wrapped object's Governor lacks {what}.", stacklevel=2
        )


def _source_of(governor: RuntimeOwner) -> Any:
    source = governor._origin.source
    return source and (source.path if isinstance(source, WatchedFile) else source.task)


def _variable_of(governor: RuntimeOwner) -> tuple[str, str] | None:
    modules = [(name, each) for name, each in sys.modules.copy().items() if type(each) is ModuleType]
    found = (
        (name, key) for name, each in modules for key, value in vars(each).copy().items() if value is governor
    )
    # A module is listed when its import ends, so the one that made it comes before those that import it.
    return min(found, key=lambda each: each[0] in ("__main__", "__mp_main__"), default=None)


@contextmanager
def _working_on(id: str, governor: RuntimeOwner) -> Iterator[None]:
    token = _IN_PROGRESS.set({**_IN_PROGRESS.get(), id: governor})
    try:
        yield
    finally:
        _IN_PROGRESS.reset(token)


def _in_progress(id: str) -> RuntimeOwner:
    return _IN_PROGRESS.get()[id]


def _restore(create: Callable[..., RuntimeOwner], snapshot: GovernorSnapshot) -> RuntimeOwner:
    own = None if snapshot.id in GOVERNORS.by_id else _find_variable(snapshot)
    with GOVERNORS.lock:
        if (governor := GOVERNORS.by_id.get(snapshot.id) or own) is None:
            governor = GOVERNORS.loaded.get(snapshot.settings) or _create(create, snapshot)
        elif str(governor._runtime.engine.store) == "memory://" and (own or snapshot.pid != os.getpid()):
            snapshot.report_lost_store()  # It was inherited through a fork, or made again.
        GOVERNORS.keep(governor)
        with _working_on(snapshot.id, governor):
            load_attachments(governor._runtime, snapshot.attachments)
    for hook in snapshot.load_hooks:
        governor._runtime.load_hooks.add(hook)
        hook(governor._runtime)
    return governor


def _create(create: Callable[..., RuntimeOwner], snapshot: GovernorSnapshot) -> RuntimeOwner:
    governor = create(**snapshot.arguments(GOVERNORS.stores()))
    del GOVERNORS.by_id[governor._origin.id]
    governor._origin.id, governor._origin.pid = snapshot.id, snapshot.pid
    GOVERNORS.by_id[snapshot.id] = GOVERNORS.loaded[snapshot.settings] = governor
    return governor


def _find_variable(snapshot: GovernorSnapshot) -> RuntimeOwner | None:
    """The module's own Governor, if it is equal. Its functions will use that one, and two would both charge a call."""
    if snapshot.variable is None:
        return None
    module, name = snapshot.variable
    with suppress(Exception):  # The module may be missing here, or be another program.
        found: RuntimeOwner = getattr(importlib.import_module(module), name)
        engine, protocol = found._runtime.engine, snapshot.protocol
        same_protocol = snapshot.source or engine.policies.current.hash == (protocol and protocol.hash)
        settings = _source_of(found), str(engine.store), found._runtime.sees_requests
        if same_protocol and settings == (snapshot.source, snapshot.store.name, snapshot.http):
            return found
    return None
