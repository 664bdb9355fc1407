"""Finds the names and context variables that a tool's or a node's code can reach.

Python does not report a read of a `ContextVar`, and `get_config()` is one. So this follows the code's references
instead: its globals, its closure, and those attributes of objects whose names it uses. It runs none of that code.
"""

import functools
import gc
import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from contextvars import ContextVar, copy_context
from itertools import islice
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from langchain_core.runnables import Runnable

MAX_OBJECTS = 20_000
MAX_ITEMS = 200
MAX_LIBRARY_CALLS = 2
"""How deep it follows calls into installed libraries other than the code's own."""

_LARGE_SIZE, _MAX_KEPT = 300, 256
_OWN = {"governor", "governor_http", "governor_langchain"}
_NOT_READ = {*_OWN, "langchain", "langchain_core", "langgraph", "langsmith", "opentelemetry", "pydantic"}
_NOT_READ |= sys.stdlib_module_names
_ENTRY_POINTS = (
    *("func", "afunc", "coroutine", "_run", "_arun", "spec", "operation", "run", "arun", "invoke", "ainvoke"),
    *("bound", "nodes", "first", "middle", "last", "steps__", "_tools_by_name", "__wrapped__"),
    *("__call__", "__init__", "__getattr__", "__getitem__", "__get__", "__enter__", "__aenter__", "__str__"),
)
"""The attributes through which Python and the frameworks get to the application's code."""
_WRAPPERS = (MethodType, BuiltinMethodType, CellType, functools.partial, property, staticmethod, classmethod)
_ATOMS = {str, bytes, int, float, bool, type(None)}


class Reachable:
    def __init__(self, root: Any) -> None:
        self.names = set(_ENTRY_POINTS)
        """The names and the strings in the code."""
        self.parameters: set[str] = set()
        self._variables: set[ContextVar[Any]] = set()
        self.has_runnable = False
        """It may call another runnable, which gets the config without being passed it."""
        self._root, self._root_state = root, getattr(root, "__dict__", None)
        self._package = ""
        self._queue = deque([(root, 0)])
        self._unused: defaultdict[str, list[tuple[Any, int]]] = defaultdict(list)
        seen: dict[int, Any] = {}
        while self._queue and len(seen) < MAX_OBJECTS:
            value, depth = self._queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(value, depth)
        self.complete, self.size = not self._queue, len(seen)
        self._queue.clear()
        self._unused.clear()

    def variables(self) -> set[ContextVar[Any]]:
        """If not all the code was followed, it may read any that the application has set."""
        others = () if self.complete else copy_context().items()
        return self._variables | {each for each, value in others if _is_applications(value)}

    def _visit(self, value: Any, depth: int) -> None:
        kind = type(value)  # `isinstance` would ask a proxy for its class.
        if kind is str:
            self._use([value])
        elif kind is ContextVar:
            self._variables.add(value)
        elif kind is FunctionType:
            self._visit_function(value, depth)
        elif issubclass(kind, ModuleType):
            self._offer(value if _is_read(_attributes(value).get("__name__")) else None, depth)
        elif issubclass(kind, type):
            for each in value.__mro__:
                self._offer(each if _is_read(vars(each).get("__module__", "builtins")) else None, depth)
        elif kind in (dict, list, tuple):
            self._add(list(islice(value.values() if kind is dict else value, MAX_ITEMS)), depth)
        else:
            self.has_runnable |= Runnable in kind.__mro__ and vars(value) is not self._root_state
            has_slots = "__slots__" in vars(kind) and _is_read(kind.__module__)
            self._add(gc.get_referents(value) if has_slots or issubclass(kind, _WRAPPERS) else [], depth)
            self._add([kind], depth)
            self._offer(value, depth)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        module = function.__globals__.get("__name__")
        package = str(module).partition(".")[0]
        self._offer(function, depth)
        if package not in _OWN:
            self._add(function.__closure__ or (), depth)
        if not _is_read(module):
            self.names.add(function.__name__)  # It may have been imported under another name.
            return
        self._package = self._package or package
        depth += package != self._package and "-packages" in function.__code__.co_filename
        if depth > MAX_LIBRARY_CALLS:
            return
        names, strings = _words_in(function.__code__)
        self._use(names + strings)
        self.parameters.update(function.__code__.co_varnames)
        self._add([function.__defaults__, function.__kwdefaults__], depth)
        self._queue += ((function.__globals__[name], depth) for name in names if name in function.__globals__)
        # It may import a module only when it runs, also from its own package.
        own = function.__globals__.get("__package__")
        self._add((sys.modules.get(each) for name in names for each in (name, f"{own}.{name}")), depth)

    def _add(self, values: Iterable[Any], depth: int) -> None:
        self._queue += ((value, depth) for value in values if type(value) not in _ATOMS)

    def _offer(self, holder: Any, depth: int) -> None:
        """Follow each of its attributes, once some code uses the name."""
        for name, value in _attributes(holder).items():
            (self._queue if name in self.names else self._unused[name]).append((value, depth))

    def _use(self, names: Iterable[str]) -> None:
        for name in names:
            self.names.add(name)
            self._queue += self._unused.pop(name, ())


_large: dict[int, Reachable] = {}
"""By the id of a target's attributes, which its proxies share. Each keeps its target, so that no id is reused."""


def reachable_from(target: Any) -> Reachable:
    """Code that takes long to follow, such as a database client's, is followed only once."""
    key = id(vars(target) if isinstance(target, Runnable) else target)
    found = _large.get(key) or Reachable(target)
    if found.size > _LARGE_SIZE and key not in _large:
        if len(_large) >= _MAX_KEPT:
            _large.clear()
        _large[key] = found
    return found


def _is_read(module: object) -> bool:
    return str(module).partition(".")[0] not in _NOT_READ


def _is_applications(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "uuid", "types") or _is_read(type(value).__module__)


def _attributes(holder: Any) -> dict[str, Any]:
    try:
        is_class = issubclass(type(holder), type)
        return dict(vars(holder) if is_class else object.__getattribute__(holder, "__dict__"))
    except Exception:  # It has none, or is a proxy that has nothing behind it.
        return {}


@functools.lru_cache(maxsize=4096)
def _words_in(code: CodeType) -> tuple[list[str], list[str]]:
    """Its names and its strings, with those of the functions inside it."""
    names, strings, constants = list(code.co_names), [], list(code.co_consts)
    for constant in constants:  # The loop appends to the list.
        if isinstance(constant, CodeType):
            names += constant.co_names
            constants += constant.co_consts
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, str):
            strings.append(constant)
    return names, strings
