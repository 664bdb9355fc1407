"""A recursive-descent parser for DOT: from the lexer's tokens to nodes with attributes and predecessors."""

from collections import ChainMap
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NoReturn

from governor.errors import PlanError, PlanProblem
from governor.plan_format.lexer import KEYWORDS, Token
from governor.plan_format.model import MAX_DEPTH, MAX_STEPS
from governor.util.error_text import quoted

MAX_ARROWS = 250_000
MAX_ARROWS_IN_CHAIN = 2_498
MAX_SUBGRAPHS = 5_000
MAX_ATTRIBUTES = 64
_ATTRIBUTE_KEYS = {
    "label": "label",
    **dict.fromkeys(("input", "inputs"), "input"),
    **dict.fromkeys(("output", "outputs"), "output"),
    **dict.fromkeys(("args", "arg", "arguments", "params", "parameters"), "args"),
}
"""The attributes that a plan uses, by each accepted spelling. All others are ignored."""


@dataclass(eq=False)
class DotNode:
    id: str
    line: int
    attributes: dict[str, Token]
    predecessors: set[str] = field(default_factory=set)
    explicit_values: dict[str, str] = field(default_factory=dict)
    """The first value that was written on the node itself, for each attribute."""
    conflict: Token | None = None
    """The name of an attribute that was given a second, different value."""


@dataclass
class _NodeGroup:
    """One side of an arrow: a comma-separated list of nodes, or a subgraph."""

    defaults: ChainMap[str, Token]
    members: set[str] = field(default_factory=set)
    subgraphs: dict[str, "_NodeGroup"] = field(default_factory=dict)
    size: int = 0
    """How many nodes it mentions, repeats included."""


def parse_nodes(tokens: list[Token]) -> list[DotNode]:
    """Return the graph's nodes in order of first mention. Raises PlanError for bad syntax or size."""
    if tokens[0].kind != "digraph":
        _reject("A plan's arrows have a direction. Write `digraph` and `->`.", tokens[0])
    _check_limits(tokens)
    parser = _DotParser(tokens)
    parser.expect("digraph")
    parser.accept("id")
    parser.parse_body(_NodeGroup(ChainMap()))
    return list(parser.nodes.values())


class _DotParser:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens, self.position = tokens, 0
        self.nodes: dict[str, DotNode] = {}
        self.arrow_count = 0

    def peek(self, offset: int = 0) -> Token:
        return self.tokens[self.position + offset]

    def accept(self, *kinds: str) -> Token | None:
        if (token := self.peek()).kind not in kinds:
            return None
        self.position += 1
        return token

    def expect(self, kind: str) -> Token:
        token = self.peek()
        if not self.accept(kind):
            hint = 'Write each step as A [label="..."]; and each arrow as A -> B;'
            if token.kind in KEYWORDS:
                hint = "That is a keyword. As a name, put it in double quotes."
            _reject(f"This is not valid DOT, near {quoted(token.text)}. {hint}", token)
        return token

    def parse_body(self, graph: _NodeGroup) -> None:
        self.expect("{")
        while not self.accept("}"):
            if keyword := self.accept("node", "edge", "graph"):
                if self.peek().kind != "[":
                    self.expect("[")
                attributes = self.parse_attributes()
                if keyword.kind == "node":
                    graph.defaults.update(attributes)
            elif self.peek().kind == "id" and self.peek(1).kind == "=":
                self.parse_assignment()
                self.parse_attributes()
            else:
                self.parse_nodes_or_arrows(graph)
            self.accept(";")

    def parse_nodes_or_arrows(self, graph: _NodeGroup) -> None:
        is_node_list = self.peek().kind == "id"
        groups, arrows = [self.parse_group(graph)], list[Token]()
        while arrow := self.accept("->"):
            arrows.append(arrow)
            groups.append(self.parse_group(graph))
            if len(arrows) > MAX_ARROWS_IN_CHAIN:
                _reject("This chain of arrows is too long. Break it into several.", arrow)
        attributes = self.parse_attributes()
        if is_node_list and not arrows:
            for name in groups[0].members:
                self.nodes[name].attributes.update(attributes)
        for arrow, (tails, heads) in zip(arrows, pairwise(groups), strict=True):
            # An arrow counts once for each graph or subgraph around it.
            self.arrow_count += tails.size * heads.size * len(graph.defaults.maps)
            if self.arrow_count > MAX_ARROWS:
                _reject(f"The plan is above the limit of {MAX_ARROWS:,} arrows. Leave some out.", arrow)
            for name in heads.members if tails.members else ():
                self.nodes[name].predecessors |= tails.members

    def parse_group(self, graph: _NodeGroup) -> _NodeGroup:
        group = _NodeGroup(graph.defaults.new_child())
        if self.peek().kind == "id":
            while not group.size or self.accept(","):
                group.members.add(self.parse_node(graph))
                group.size += 1
        else:
            if self.accept("subgraph") and (name := self.accept("id")):
                group = graph.subgraphs.setdefault(name.text, group)
            # A dangling `->` or `subgraph` before the graph's last brace is ignored.
            if self.position < len(self.tokens) - 1:
                self.parse_body(group)
            group.size = min(group.size, MAX_STEPS)
        graph.members |= group.members
        graph.size += group.size
        return group

    def parse_node(self, graph: _NodeGroup) -> str:
        name = self.expect("id")
        if name.text not in self.nodes:
            self.nodes[name.text] = DotNode(name.text, name.line, dict(graph.defaults))
        for _ in ("port", "compass point"):
            if self.accept(":"):
                self.expect("id")
        return name.text

    def parse_attributes(self) -> dict[str, Token]:
        """Parse any number of `[name=value, ...]` lists, and note a value that conflicts with an earlier one."""
        follows_name = self.peek(-1).kind == "id" and self.peek(-2).kind != "->"
        owner = self.nodes.get(self.peek(-1).text) if follows_name else None
        attributes = {}
        while self.accept("["):
            while not self.accept("]"):
                name, value = self.parse_assignment()
                if key := _ATTRIBUTE_KEYS.get(name.text.lower()):
                    attributes[key] = value
                    if owner and owner.explicit_values.setdefault(key, value.text) != value.text:
                        owner.conflict = name
                self.accept(",", ";")
        return attributes

    def parse_assignment(self) -> tuple[Token, Token]:
        name = self.expect("id")
        self.expect("=")
        return name, self.expect("id")


def _check_limits(tokens: list[Token]) -> None:
    subgraphs = depth = attributes = 0
    for previous, token in pairwise(tokens):
        subgraphs += token.kind == "{"
        depth += (token.kind == "{") - (token.kind == "}")
        attributes = 0 if token.kind == "[" and previous.kind != "]" else attributes + (token.kind == "=")
        if depth < 0:
            _reject("This } closes nothing. Remove it.", token)
        if depth > MAX_DEPTH:
            _reject(f"Subgraphs are nested past the limit of {MAX_DEPTH} levels.", token)
        if subgraphs > MAX_SUBGRAPHS:
            _reject(f"The plan is above the limit of {MAX_SUBGRAPHS:,} subgraphs. Leave some out.", token)
        if token.kind == "]" and attributes > MAX_ATTRIBUTES:
            message = f"This statement is above the limit of {MAX_ATTRIBUTES} attributes. Leave some out."
            _reject(message, token)


def _reject(message: str, token: Token) -> NoReturn:
    raise PlanError(PlanProblem(message, line=token.line))
