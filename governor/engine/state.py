"""What enforcement stores about a run or a thread. The table names and JSON keys here are stored data."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NotRequired, TypedDict, TypeVar

from governor.contracts.conditions import Condition, all_keys_read
from governor.engine.state_rules import TAINTED, StateRules
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.util.serialization import to_payload
from governor.util.text_index import TextIndex
from governor.util.threads import cached_property

V = TypeVar("V")
_LABELS_TABLE = "label"

RETRY_POINTS = "retry from"


@dataclass(eq=False, repr=False, slots=True)
class StateTable(dict[str, V]):
    """JSON values by key. Change it only by assignment and `remove`, which note what has to be saved."""

    changed: set[str] = field(default_factory=set)

    def __setitem__(self, key: str, value: V) -> None:
        dict.__setitem__(self, key, value)
        self.changed.add(key)

    def remove(self, *keys: str) -> None:
        for key in keys:
            self.pop(key, None)
            self.changed.add(key)


class StateValue(StateTable[V]):
    """A table of at most one value."""

    __slots__ = ()

    @property
    def value(self) -> V | None:
        return self.get("")

    @value.setter
    def value(self, value: V | None) -> None:
        if value is None:
            self.remove("")
        else:
            self[""] = value


def table(stored_name: str, kind: type[StateTable[Any]] = StateTable) -> Any:
    """Declares a field of a `StoredState`."""
    return field(default_factory=kind, metadata={"table": stored_name})


@dataclass(eq=False)
class StoredState:
    """Tables that are read in memory, and written to one space of a store in batches."""

    store: Store | None = None
    space: str = ""
    ttl: float | None = None
    loaded: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    """Those of the run that is using it. They are stored with its changes, so that `governor forget` finds it."""
    stored_labels: StateTable[bool] = table(_LABELS_TABLE)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def _tables(self) -> dict[str, StateTable[Any]]:
        return {each.metadata["table"]: getattr(self, each.name) for each in fields(self) if each.metadata}

    @property
    def has_changes(self) -> bool:
        return self.store is not None and any(each.changed for each in self._tables.values())

    @property
    def is_saving(self) -> bool:
        """Another thread has taken the changes, and has yet to write them."""
        return self._lock.locked()

    def load(self) -> bool:
        """Returns whether anything was stored. A value that was set before that could be read is newer, and stays."""
        tables, stored = self._tables, self.store.get_all(self.space) if self.store else {}
        for name, value in stored.items():
            table_name, key = json.loads(name)
            if table_name in tables:
                tables[table_name].setdefault(key, json.loads(value))
        self.loaded = True
        return bool(stored)

    def save(self, write: Callable[[Mapping[str, bytes | None]], None] | None = None) -> None:
        """`write` takes the place of a plain `put`, and is called even if nothing has changed."""
        with self._lock:
            if self.store is None:
                return
            tables = self._tables
            for key in (make_key(*label) for label in self.labels.items()):
                if key not in self.stored_labels and self.has_changes:
                    self.stored_labels[key] = True
            changed = [
                (name, each.changed.pop())
                for name, each in tables.items()
                if each.changed
                for _ in range(len(each.changed))
            ]
            try:
                values = {make_key(name, key): _encode(tables[name], key) for name, key in changed}
                if write is not None:
                    write(values)
                elif values:
                    self.store.put(self.space, values, self.ttl)
            except BaseException:
                for name, key in changed:
                    tables[name].changed.add(key)
                raise

    def clear(self, *, keep: StateTable[Any] | None = None) -> None:
        for each in self._tables.values():
            if each is not keep:
                each.remove(*each)

    def discard(self) -> None:
        """Delete the stored copy, and store nothing from now on."""
        with self._lock:
            store, self.store = self.store, None
            if store is not None:
                store.drop(self.space)


def stored_label_key(name: str, value: str) -> str:
    """The key that the space of a `StoredState` has once a run with this label has changed it."""
    return make_key(_LABELS_TABLE, make_key(name, value))


def stored_label_names(keys: Iterable[str]) -> set[str]:
    """The names of the labels among the keys of such a space."""
    return {json.loads(key)[0] for table_name, key in map(json.loads, keys) if table_name == _LABELS_TABLE}


def _encode(values: StateTable[Any], key: str) -> bytes | None:
    value = values.get(key, missing := object())
    return None if value is missing else json.dumps(value).encode()


class CacheEntry(TypedDict):
    at: float
    result: Any


class TaintSource(TypedDict):
    """An untrusted step. For a result that was found in a history, `step` is `None`, and `tool` may be."""

    tool: str | None
    run: str
    step: str | None
    batches: list[str]
    """The `Call.batch` of the step and of those around it. The calls in them cannot have read its output."""
    at: float


class TextOrigin(TypedDict):
    role: str
    """`user`, `prompt`, `result` or `message`, as in a `Passage`."""
    tool: str | None
    run: NotRequired[str]
    step: NotRequired[str]
    args: NotRequired[str]
    """What the text may only be repeating: the arguments of its call, or what a person's edit replaced."""


@dataclass(eq=False)
class ThreadState(StoredState):
    """What rules need to know of a thread's past."""

    succeeded: StateTable[bool] = table("succeeded")
    results: StateTable[Any] = table("result")
    """The latest of each tool or node that a condition reads."""
    variables: StateTable[Any] = table("var")
    continuity: StateValue[Literal["intact", "lost"] | float] = table("continuity", StateValue)
    """Whether an earlier state is missing from this one. Until a rule needs to know: when it was found empty."""
    rules: StateValue[StateRules] = table("rules", StateValue)
    """Those of its latest turn."""
    earlier_rules: StateTable[StateRules | None] = table("earlier rules")
    """By when they were added to, until a rule needs to know what they missed. `None` if they were not stored."""
    unknown: StateTable[bool] = table("unknown")
    """The facts that an earlier step may have changed unrecorded. One that has a value since is known again."""
    cache: StateTable[CacheEntry] = table("cache")
    grounding_texts: StateTable[str] = table("said")
    """User messages and results, by their hashes."""
    origins: StateTable[list[TextOrigin]] = table("origin")
    """By the same hashes. They are kept only under a protocol that names sources."""
    taint: StateTable[TaintSource] = table("taint")
    _index: TextIndex | None = None
    _index_lock: threading.Lock = field(default_factory=threading.Lock)

    def add_grounding_text(self, text: str, origin: TextOrigin | None) -> None:
        key = to_payload(text).hash
        with self._index_lock:
            if origin is not None and origin not in (known := self.origins.get(key, [])):
                self.origins[key] = [*known, origin]
            if key not in self.grounding_texts:
                self.grounding_texts[key] = text
                if self._index is not None:
                    self._index.add(key, text)

    def origins_of(self, text: str) -> Sequence[TextOrigin]:
        return self.origins.get(to_payload(text).hash, ())

    def find_origins(
        self, value: str | int | float, accept: Callable[[str, Sequence[TextOrigin]], bool]
    ) -> Sequence[TextOrigin] | None:
        """The origins of the first text that has the value, and that is accepted with them."""
        with self._index_lock:
            if (index := self._index) is None:
                index = self._index = TextIndex()
                for key, text in list(self.grounding_texts.items()):
                    index.add(key, text)
        found = index.find(
            value, lambda key: accept(self.grounding_texts.get(key, ""), self.origins.get(key, ()))
        )
        return None if found is None else self.origins.get(found, ())

    def load(self) -> bool:
        was_stored = super().load()
        with self._index_lock:
            self._index = None
        return was_stored

    def has_lost(self, condition: Condition) -> bool:
        """Whether the condition reads something that was lost or never recorded, and has not been set since."""
        is_lost = self.continuity.value == "lost"
        if not (is_lost or self.unknown):
            return False
        for variable, known in ("vars", self.variables), ("results", self.results):
            keys = all_keys_read(condition.source, variable)
            prefix = f"{variable}."
            unknown = {each.removeprefix(prefix) for each in list(self.unknown) if each.startswith(prefix)}
            if is_lost or "*" in unknown:
                if keys is None or not keys <= known.keys():
                    return True
            elif (unknown if keys is None else unknown & keys) - known.keys():
                return True
        return TAINTED in condition.names and not self.taint and (is_lost or TAINTED in self.unknown)

    def forget(self, fact: str) -> None:
        self.unknown[fact] = True
        if fact.startswith("vars."):
            self.variables.remove(fact.removeprefix("vars."))

    def clear(self, *, keep: StateTable[Any] | None = None) -> None:
        super().clear(keep=keep)
        with self._index_lock:
            self._index = None


class RunProgress(TypedDict):
    ledger: dict[str, int]
    tally: dict[str, int]
    states: list[str]
    seconds: float
    labels: dict[str, str]
    protocol: str | None
    stop: list[Any] | None


class JournalEntry(TypedDict, total=False):
    step: str
    ended: bool
    result: Any
    harmless: bool
    """The call is idempotent, or did not run."""
    raised: Any
    in_doubt: bool
    """Though it raised, it may have had its effect."""
    fault: list[Any]
    """How it failed before its fallback paused the run: a code, a message and a detail."""


class QuestionCause(TypedDict):
    code: str
    message: str
    transited: bool


class Question(TypedDict):
    """A question to a person about one call. Once it is approved, only `waived` and `args` are kept."""

    waived: list[str]
    """The ids of the guards that a person has lifted for this call."""
    args: dict[str, Any] | None
    """The arguments as a person has edited them."""
    id: NotRequired[str]
    step: NotRequired[str]
    at: NotRequired[float]
    fault: NotRequired[QuestionCause]
    guard: NotRequired[str]
    shortfall: NotRequired[tuple[str, int] | None]
    request: NotRequired[dict[str, Any]]
    resume_code: NotRequired[list[str]]
    shown: NotRequired[bool]
    announced: NotRequired[bool]
    decision: NotRequired[dict[str, Any]]


class WrapUp(TypedDict):
    """The failure for which a run wraps up, and whether it has had its last model call."""

    code: str
    message: str
    done: bool


@dataclass(eq=False)
class RunState(ThreadState):
    """What a resume needs. A run that has no thread keeps its thread state here too."""

    progress: StateValue[RunProgress] = table("progress", StateValue)
    lineage: StateValue[dict[str, Any]] = table("lineage", StateValue)
    sampled: StateValue[bool] = table("sampled", StateValue)
    open_threads: StateTable[list[str]] = table("open")
    """The space and key of each record that points a thread's resume at this run."""
    journal: StateTable[JournalEntry] = table("journal")
    positions: StateTable[str] = table("position")
    """By position, the journal keys of the claims whose invocations are under way, or ended in an error."""
    retry_points: StateTable[bool] = table(RETRY_POINTS)
    """The checkpoints at which a resume gave its answer and then failed. It can be sent there again."""
    repeats: StateTable[tuple[str | None, int]] = table("repeats")
    """By call, its last result's hash or failure code, and how often in a row it had that."""
    unreachable: StateTable[str] = table("unreachable")
    """By call, the step at which it was marked so."""
    forced_calls: StateTable[dict[str, Any]] = table("owed")
    """By tool, the arguments of a call that `call_tool` has queued."""
    forced_for_code: StateTable[bool] = table("called_for")
    wrap_up: StateValue[WrapUp] = table("wrap up", StateValue)
    questions: StateTable[Question] = table("question")
    shown_arguments: StateTable[dict[str, Any]] = table("arguments")
    """By question, the parsed arguments that it is about. After an edit, also that `edit` and what it has `sent`."""
    has_new_answers: StateValue[bool] = table("answered", StateValue)
    deferred_question: StateValue[str] = table("ask next", StateValue)
    answered_at: StateValue[int] = table("consume resume", StateValue)
    unfinished_plans: StateTable[bool] = table("plan")
    completed_plans: StateTable[list[dict[str, Any]]] = table("completed plan")
    """The checkpoint entries of a plan whose node may yet be run again."""
