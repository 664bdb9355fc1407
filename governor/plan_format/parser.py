"""Graphviz's parser, given only what it takes safely.

It fails on long strings, gives up on long chains with half a graph, and does quadratic work on some input.
So it reads the grammar with a number in place of each name and text, and sizes are checked first.
"""

import ctypes
import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NoReturn

from governor.errors import GovernorError, PlanError, PlanProblem
from governor.plan_format.lexer import NAMING, Token
from governor.plan_format.model import MAX_DEPTH, MAX_STEPS
from governor.util.messages import quoted

MAX_ARROWS = 250_000
MAX_SUBGRAPHS = 5_000
MAX_ATTRIBUTES = 64
_KEYS = {"label": "label", "args": "args", "input": "input", "output": "output"}
_KEYS |= {"inputs": "input", "outputs": "output"}
_KEYS |= dict.fromkeys(("arg", "arguments", "params", "parameters"), "args")
"""The attributes that mean something to a plan, by each spelling. Graphviz sees no other."""
_LAST = "last"
_LOCKS: dict[int, threading.Lock] = {}
"""By process, since a fork can copy a lock as held."""
_Listener = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)


@dataclass
class Node:
    id: str
    line: int
    attributes: dict[str, Token] = field(default_factory=dict)
    after: tuple[str, ...] = ()
    repeated: Token | None = None
    """A second value for one of its attributes, which Graphviz would let win in silence."""


@contextmanager
def graphviz() -> Iterator[tuple[Any, list[bytes]]]:
    """pygraphviz for one thread at a time, and the messages that it would have written to stderr."""
    try:
        import pygraphviz  # type: ignore[import-untyped]
    except ImportError:
        raise GovernorError('Plans need the extra `plans`. Run: pip install "pygraphviz>=2"') from None
    said: list[bytes] = []

    def hear(text: bytes) -> int:
        said.append(text)
        return 0

    listener = _Listener(hear)

    with _LOCKS.setdefault(os.getpid(), threading.Lock()):
        listen = None
        with suppress(AttributeError, OSError):  # Windows does not export it from here.
            listen = ctypes.CDLL(pygraphviz._graphviz.__file__).agseterrf
            listen.argtypes, listen.restype = [_Listener], _Listener
        before = listen and listen(listener)
        try:
            yield pygraphviz, said
        finally:
            if listen:
                listen(before)


def nodes_of(tokens: list[Token]) -> list[Node]:
    """The graph's nodes, in the order of their first mention."""
    if tokens[0].kind != "digraph":
        _refuse("A plan's arrows have a direction. Write `digraph` and `->`.", tokens[0])
    outline = _Outline(tokens)
    with graphviz() as (library, said), closing(library.AGraph()) as graph:
        with suppress(library.DotError):
            graph.from_string(outline.text)
        if graph.handle is None or not graph.has_node(_LAST):
            raise PlanError(_syntax_problem(b"".join(said).decode(errors="replace"), tokens))
        for name, node in outline.nodes.items():
            values = graph.get_node(name).attr
            node.attributes = {key: tokens[int(values[key])] for key in outline.keys if values[key]}
            node.after = tuple(sorted(outline.nodes[each].id for each in graph.predecessors_iter(name)))
    return list(outline.nodes.values())


class _Outline:
    """The graph with one token on each line, so that a line in Graphviz's message names a token."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.nodes: dict[str, Node] = {}
        self.keys: set[str] = set()
        self._names: dict[tuple[str, str], str] = {}
        self._given: dict[tuple[str, str], str] = {}
        self._owner: Node | None = None
        words = list(self._words())
        _count_parts(tokens)
        _count_arrows(tokens, words)
        # Once anything has been drawn in this process, every graph has a default label.
        defaults = " ".join(f'{key}=""' for key in self.keys)
        body = "\n".join(words[:-1]).replace("{", f"{{ node [{defaults}];", 1)
        # Being strict, it keeps one arrow for each pair. Its last node shows that it was read to the end.
        self.text = f"strict {body}\n{{{_LAST}}} }}"

    def _words(self) -> Iterator[str]:
        tokens, listing = self.tokens, False
        for at, token in enumerate(tokens):
            if token.kind != "id":
                if token.kind == "[" and tokens[at - 1].kind != "]":
                    named = tokens[at - 1].kind == "id" and tokens[at - 2].kind != "->"
                    name = self._names.get(("n", tokens[at - 1].text), "")
                    self._owner = self.nodes.get(name) if named else None
                listing = token.kind == "[" or (listing and token.kind != "]")
                # Graphviz would copy each attribute of the graph into every subgraph, and a plan needs none.
                yield "edge" if token.kind == "graph" else token.kind
            elif tokens[at - 1].kind == "=":
                yield str(at) if listing else f"{at}]"
            elif tokens[at + 1].kind == "=":
                yield self._key(token, tokens[at + 2]) if listing else "edge[other"
            elif listing or tokens[at - 1].kind in NAMING:
                yield self._names.setdefault(("s", token.text), f"s{at}")
            else:
                name = self._names.setdefault(("n", token.text), f"n{at}")
                if name not in self.nodes:
                    self.nodes[name] = Node(token.text, token.line)
                yield name

    def _key(self, name: Token, value: Token) -> str:
        if (key := _KEYS.get(name.text.lower())) is None:
            return "other"
        self.keys.add(key)
        if self._owner and self._given.setdefault((self._owner.id, key), value.text) != value.text:
            self._owner.repeated = name
        return key


def _count_parts(tokens: list[Token]) -> None:
    subgraphs = depth = attributes = 0
    for before, token in pairwise(tokens):
        subgraphs += token.kind == "{"
        depth += (token.kind == "{") - (token.kind == "}")
        attributes = 0 if token.kind == "[" and before.kind != "]" else attributes + (token.kind == "=")
        if depth < 0:
            _refuse("This } closes nothing. Remove it.", token)
        if depth > MAX_DEPTH:
            _refuse(f"Subgraphs are nested past the limit of {MAX_DEPTH} levels.", token)
        if subgraphs > MAX_SUBGRAPHS:
            _refuse(f"The plan is above the limit of {MAX_SUBGRAPHS:,} subgraphs. Leave some out.", token)
        if token.kind == "]" and attributes > MAX_ATTRIBUTES:
            _refuse(
                f"This statement is above the limit of {MAX_ATTRIBUTES} attributes. Leave some out.", token
            )


def _count_arrows(tokens: list[Token], words: list[str]) -> None:
    """`{A B} -> {C D}` is four arrows, and Graphviz keeps each in every subgraph around it."""
    mentions = arrows = size = 0
    tails: int | None = None
    opened: list[tuple[int, int | None, str]] = []
    sizes: dict[str, int] = {}
    for at, word in enumerate(words):
        heads = 0
        if word == "{":
            opened.append((mentions, tails, words[at - 1] if words[at - 2] == "subgraph" else str(at)))
            tails = None
        elif word == "}":
            start, tails, name = opened.pop()
            size = heads = sizes[name] = min(sizes.get(name, 0) + mentions - start, MAX_STEPS)
            mentions = start + size
        elif word == "->":
            tails = size
        elif word[0] == "n" and word != "node":
            mentions, heads = mentions + 1, 1
            size = size + 1 if words[at - 1] == "," else 1
        arrows += heads * (tails or 0) * len(opened)
        if (heads or word == "}") and words[at + 1 : at + 2] not in ([","], [":"]):
            tails = None
        if arrows > MAX_ARROWS:
            _refuse(f"The plan is above the limit of {MAX_ARROWS:,} arrows. Leave some out.", tokens[at])


def _syntax_problem(said: str, tokens: list[Token]) -> PlanProblem:
    mend = 'Write each step as A [label="..."]; and each arrow as A -> B;'
    if not (found := re.search(r"line (\d+)", said)):
        return PlanProblem(f"This is not valid DOT. {mend}")
    token = tokens[min(int(found[1]), len(tokens)) - 1]
    if "memory exhausted" in said:
        mend = "This chain of arrows is too long. Break it into several."
    elif token.kind.isalpha() and token.kind != "id":
        mend = "That is a keyword. As a name, put it in double quotes."
    return PlanProblem(f"This is not valid DOT, near {quoted(token.text)}. {mend}", line=token.line)


def _refuse(message: str, token: Token) -> NoReturn:
    raise PlanError(PlanProblem(message, line=token.line))
