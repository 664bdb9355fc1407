"""Finds the graph in a file or a model's reply, as tokens. The usual slips in quoting are mended here."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from governor.errors import PlanError, PlanProblem
from governor.plan_format.model import MAX_STEPS, TOO_MANY
from governor.util.messages import STRAIGHTEN, has_typographic_quotes, quoted

KEYWORDS = ("digraph", "graph", "subgraph", "node", "edge", "strict")
NAMING = ("digraph", "subgraph", ":", "=")
"""What follows one of these is not a node."""
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_LANDMARK = re.compile(
    r"""^[ \t]*+(?:(?://|\#)[^\n]*+ | /\*.*?(?:\*/|\Z)) | <think>.*?(?:</think>|\Z)
    | (?P<marker>\[(?:START|END)_GRAPH\])
    | (?P<header>\b(?:di)?graph\b (?:\s++|//[^\n]{0,500}+|/\*.{0,500}?\*/){0,9}+
        (?:[\w.-]{1,200}+|"[^"]{0,200}+")? (?:\s++|//[^\n]{0,500}+|/\*.{0,500}?\*/){0,9}+ \{)""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE | re.DOTALL,
)
_TOKEN = re.compile(
    rf"""(?:\s++ | (?://|\#)[^\n]*+ | /\*.*?(?:\*/|\Z))*+
    (?: (?P<string>{_STRING}(?:\s*+\+\s*+{_STRING})*+) | (?P<word>-?\d*+\.\d++|-\d++|\w++)
      | (?P<end>\[END_GRAPH\]|```|\Z) | (?P<mark>->|--|[][{{}}=;,:]) | (?P<other>.) )""",
    re.VERBOSE | re.DOTALL,
)
# JSON that is not in a well-formed DOT string: bare, in single quotes, or with its quotes not escaped once.
_LOOSE_JSON = re.compile(r"""\s*+(?:'\s*+(?=\{)|(?=\{)|"\s*+(?=\{\s*+(?:\\\\++)?"))""")
_CUT_SHORT = (
    "The graph is not closed, as if it was cut short. Close each quote and bracket, and end it with }."
)


class Token(NamedTuple):
    kind: str
    """`id`, or the keyword or mark itself."""
    text: str
    line: int


@dataclass
class _Graph:
    marked: bool
    tokens: list[Token] = field(default_factory=list)
    problem: PlanProblem | None = None

    def rank(self) -> tuple[bool, bool, bool]:
        """Prose can look like the start of a graph, and a reply can quote one beside its answer."""
        labelled = any(token.text.lower() == "label" for token in self.tokens)
        return labelled, self.marked, self.tokens[0].kind == "digraph"


def graph_in(text: str) -> list[Token]:
    text = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "")
    if '"' not in text:  # An editor has curled every one of them.
        text = re.sub("[\u201c\u201d\u201e]", '"', text)
    graphs = list(_Scanner(text).graphs())
    if not any(graph.rank()[0] for graph in graphs):
        graphs += _Scanner(re.sub(r"(?m)^[ \t]*+//+ ?", "", text)).graphs()
    if not graphs:
        raise PlanError('There is no graph here. Write one as digraph G { A [label="operation"]; }')
    best = max(graph.rank() for graph in graphs)
    first, *others = (graph for graph in graphs if graph.rank() == best)
    if first.problem:
        raise PlanError(first.problem)
    wording = [token[:2] for token in first.tokens]
    for other in others:
        if [token[:2] for token in other.tokens] != wording:
            message = "This is a second graph, and a plan is one. Join them, or remove one."
            raise PlanError(PlanProblem(message, line=other.tokens[0].line))
    return first.tokens


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self._counted, self._line = 0, 1

    def graphs(self) -> Iterator[_Graph]:
        marked = False
        while found := _LANDMARK.search(self.text, self.at):
            self.at = found.start() if found["header"] else found.end()
            if found["marker"]:
                marked = "START" in found[0].upper()
            elif found["header"]:
                yield self.graph(_Graph(marked))

    def graph(self, graph: _Graph) -> _Graph:
        tokens, depth, listing, nodes = graph.tokens, 0, False, set[str]()
        while True:
            if len(tokens) > 1 and tokens[-1].kind == "=" and tokens[-2].text.lower() == "args":
                tokens += self.loose_json()
            found = _TOKEN.match(self.text, self.at)
            assert found and found.lastgroup
            group, text = found.lastgroup, found[found.lastgroup]
            line, word = self.line(found.start(group)), text.lower()
            if group == "end" or text == '"' or (word == "digraph" and depth):
                graph.problem = graph.problem or PlanProblem(_CUT_SHORT, line=line)
                self.at = found.start(group)
                return graph
            self.at = found.end()
            if (
                depth
                and not listing
                and text != "="
                and tokens[-1].kind == "id"
                and tokens[-2].kind not in NAMING
            ):
                nodes.add(tokens[-1].text)
                if len(nodes) > MAX_STEPS:  # Counted here, so that the rest need not be read.
                    raise PlanError(TOO_MANY)
            if group == "string":
                tokens.append(Token("id", "".join(map(_unquoted, re.findall(_STRING, text, re.S))), line))
            elif group == "word":
                tokens.append(Token(word if word in KEYWORDS else "id", text, line))
            elif group == "mark" or text == "\u2192":
                tokens.append(Token(text if group == "mark" else "->", text, line))
                depth += (text == "{") - (text == "}")
                if text == "}" and depth <= 0:
                    return graph
                listing = text == "[" or (listing and text != "]")
            elif text == "<":
                tokens.append(Token("id", self.markup(), line))
            else:
                graph.problem = graph.problem or PlanProblem(_stray(text), line=line)

    def line(self, position: int) -> int:
        self._line += self.text.count("\n", self._counted, position)
        self._counted = position
        return self._line

    def markup(self) -> str:
        """The text of an HTML label."""
        start, depth = self.at, 1
        for found in re.compile(r"[<>]|\Z").finditer(self.text, start):
            depth += 1 if found[0] == "<" else -1
            self.at = found.end()
            if not depth:
                break
        lines = re.sub(r"(?i)<(?:br\b[^<>]*+|/tr)>", "\n", self.text[start : self.at - 1])
        return html.unescape(re.sub(r"<[^<>]*+>|&#\d{9,}+", "", lines))

    def loose_json(self) -> list[Token]:
        if not (opening := _LOOSE_JSON.match(self.text, self.at)):
            return []
        start, depth = opening.end(), 0
        twice = re.compile(r'\{\s*+(\\++")').match(self.text, start)
        quote = re.escape(twice[1] if twice else '"')
        string = rf"{quote}.*?(?:(?<!\\){quote}|\Z)" if twice else r'"(?:[^"\\]++|\\.)*+"?'
        for found in re.compile(rf"{string}|[{{}}]|\Z", re.DOTALL).finditer(self.text, start):
            depth += (found[0] == "{") - (found[0] == "}")
            self.at = found.end()
            if not depth:
                break
        text = self.text[start : self.at]
        if closing := re.compile(rf"\s*+{opening[0].strip()}").match(self.text, self.at):
            self.at = closing.end()
        return [Token("id", re.sub(rf"(?<!\\){quote}", '"', text), self.line(start))]


def _unquoted(string: str) -> str:
    """As Graphviz has it: only a quote and a line break can be escaped."""
    return re.sub(r"\\(.)", lambda at: {'"': '"', "\n": ""}.get(at[1], at[0]), string[1:-1], flags=re.DOTALL)


def _stray(character: str) -> str:
    if has_typographic_quotes(character):
        return STRAIGHTEN
    return f"{quoted(character)} is outside quotes. Put a label, or a name that is not one word, in double quotes."
