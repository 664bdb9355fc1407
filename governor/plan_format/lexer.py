"""Finds the DOT graph in a file or a model's reply and tokenizes it, repairing common quoting mistakes."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from governor.errors import PlanError, PlanProblem
from governor.plan_format.model import MAX_STEPS, TOO_MANY_STEPS
from governor.util.error_text import QUOTES_HINT, has_typographic_quotes, quoted

KEYWORDS = ("digraph", "graph", "subgraph", "node", "edge", "strict")
_PRECEDES_NON_NODE = ("digraph", "subgraph", ":", "=")
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_MARKER_OR_HEADER = re.compile(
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
_OUTSIDE_QUOTES = "is outside quotes. Put a label, or a name that is not one word, in double quotes."
_UNCLOSED_GRAPH = (
    "The graph is not closed, as if it was cut short. Close each quote and bracket, and end it with }."
)


class Token(NamedTuple):
    kind: str
    """`id`, or the keyword or punctuation itself."""
    text: str
    line: int


@dataclass
class _CandidateGraph:
    marked: bool
    """Whether it follows a [START_GRAPH] marker."""
    tokens: list[Token] = field(default_factory=list)
    problem: PlanProblem | None = None

    def rank(self) -> tuple[bool, bool, bool]:
        """Higher is more likely the plan: prose can resemble a graph, and a reply can quote a draft."""
        labelled = any(token.text.lower() == "label" for token in self.tokens)
        return labelled, self.marked, self.tokens[0].kind == "digraph"


def tokenize_graph(text: str) -> list[Token]:
    text = re.sub(r"\r\n?", "\n", text).replace("\ufeff", "")
    if '"' not in text:  # An editor may have replaced them all with typographic quotes.
        text = re.sub("[\u201c\u201d\u201e]", '"', text)
    candidates = list(_DotScanner(text).candidates())
    if not any(graph.rank()[0] for graph in candidates):
        candidates += _DotScanner(re.sub(r"(?m)^[ \t]*+//+ ?", "", text)).candidates()
    if not candidates:
        raise PlanError('There is no graph here. Write one as digraph G { A [label="operation"]; }')
    best = max(graph.rank() for graph in candidates)
    first, *others = (graph for graph in candidates if graph.rank() == best)
    if first.problem:
        raise PlanError(first.problem)
    first_tokens = [token[:2] for token in first.tokens]
    for other in others:
        if [token[:2] for token in other.tokens] != first_tokens:
            message = "This is a second graph, and a plan is one. Join them, or remove one."
            raise PlanError(PlanProblem(message, line=other.tokens[0].line))
    return first.tokens


class _DotScanner:
    def __init__(self, text: str) -> None:
        self.text, self.position = text, 0
        self._counted_to, self._line = 0, 1

    def candidates(self) -> Iterator[_CandidateGraph]:
        marked = False
        while found := _MARKER_OR_HEADER.search(self.text, self.position):
            self.position = found.start() if found["header"] else found.end()
            if found["marker"]:
                marked = "START" in found[0].upper()
            elif found["header"]:
                yield self.scan_graph(_CandidateGraph(marked))

    def scan_graph(self, graph: _CandidateGraph) -> _CandidateGraph:
        tokens, depth, in_attributes, nodes = graph.tokens, 0, False, set[str]()
        while True:
            if len(tokens) > 1 and tokens[-1].kind == "=" and tokens[-2].text.lower() == "args":
                tokens += self.scan_unquoted_json()
            found = _TOKEN.match(self.text, self.position)
            assert found and found.lastgroup
            group, text = found.lastgroup, found[found.lastgroup]
            line, word = self.line(found.start(group)), text.lower()
            if group == "end" or text == '"' or (word == "digraph" and depth):
                graph.problem = graph.problem or PlanProblem(_UNCLOSED_GRAPH, line=line)
                self.position = found.start(group)
                return graph
            self.position = found.end()
            in_statement = depth and not in_attributes and text != "="
            if in_statement and tokens[-1].kind == "id" and tokens[-2].kind not in _PRECEDES_NON_NODE:
                nodes.add(tokens[-1].text)
                if len(nodes) > MAX_STEPS:  # Counted here, so that the rest need not be read.
                    raise PlanError(TOO_MANY_STEPS)
            if group == "string":
                tokens.append(Token("id", "".join(map(_unescape, re.findall(_STRING, text, re.S))), line))
            elif group == "word":
                tokens.append(Token(word if word in KEYWORDS else "id", text, line))
            elif group == "mark" or text == "\u2192":
                tokens.append(Token(text if group == "mark" else "->", text, line))
                depth += (text == "{") - (text == "}")
                if text == "}" and depth <= 0:
                    return graph
                in_attributes = text == "[" or (in_attributes and text != "]")
            elif text == "<":
                tokens.append(Token("id", self.scan_html_label(), line))
            else:
                message = QUOTES_HINT if has_typographic_quotes(text) else f"{quoted(text)} {_OUTSIDE_QUOTES}"
                graph.problem = graph.problem or PlanProblem(message, line=line)

    def line(self, position: int) -> int:
        self._line += self.text.count("\n", self._counted_to, position)
        self._counted_to = position
        return self._line

    def scan_html_label(self) -> str:
        """Return the text of an HTML label, without its tags."""
        start, depth = self.position, 1
        for found in re.compile(r"[<>]|\Z").finditer(self.text, start):
            depth += 1 if found[0] == "<" else -1
            self.position = found.end()
            if not depth:
                break
        lines = re.sub(r"(?i)<(?:br\b[^<>]*+|/tr)>", "\n", self.text[start : self.position - 1])
        return html.unescape(re.sub(r"<[^<>]*+>|&#\d{9,}+", "", lines))

    def scan_unquoted_json(self) -> list[Token]:
        if not (opening := _LOOSE_JSON.match(self.text, self.position)):
            return []
        start, depth = opening.end(), 0
        double_escaped = re.compile(r'\{\s*+(\\++")').match(self.text, start)
        quote = re.escape(double_escaped[1] if double_escaped else '"')
        string = rf"{quote}.*?(?:(?<!\\){quote}|\Z)" if double_escaped else r'"(?:[^"\\]++|\\.)*+"?'
        for found in re.compile(rf"{string}|[{{}}]|\Z", re.DOTALL).finditer(self.text, start):
            depth += (found[0] == "{") - (found[0] == "}")
            self.position = found.end()
            if not depth:
                break
        text = self.text[start : self.position]
        if closing := re.compile(rf"\s*+{opening[0].strip()}").match(self.text, self.position):
            self.position = closing.end()
        return [Token("id", re.sub(rf"(?<!\\){quote}", '"', text), self.line(start))]


def _unescape(string: str) -> str:
    """As in Graphviz, only a quote and a line break can be escaped."""
    return re.sub(r"\\(.)", lambda m: {'"': '"', "\n": ""}.get(m[1], m[0]), string[1:-1], flags=re.DOTALL)
