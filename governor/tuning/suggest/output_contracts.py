"""The output contracts to suggest. Where one tool was seldom called, the agent's other tools speak for it."""

from collections.abc import Iterator, Mapping

from governor.tuning.suggest.draft import Value, pattern_for
from governor.tuning.suggest.schema_inference import DEBRIS, ERROR_FIELD, FEWEST_RUNS, MANY, Results
from governor.util.formatting import count

FEWEST_TOOLS = 3
"""For a conclusion about an agent's tools at large."""


class Outputs:
    def __init__(self, tools: Mapping[str, Results]) -> None:
        self._tools = tools
        repeated = [each for each in tools.values() if each.count > 1]
        self._later = sum(each.count - 1 for each in repeated)
        """The results that came after their tool's first, and so could have differed from it."""
        many = len(repeated) >= FEWEST_TOOLS and self._later >= MANY
        steady = many and all(len(each.shape.types) == 1 for each in repeated)
        self._bars_debris = many and not any(each.has_debris for each in tools.values())
        self._contracts = {name: each.contract(1 if steady else FEWEST_RUNS) for name, each in tools.items()}
        self._errors = {sign for each in tools.values() for sign in each.errors}

    def common(self) -> Iterator[Value]:
        if self._bars_debris:
            seen = sum(each.count for each in self._tools.values())
            words = (
                f"For tools with no contract below: none of {seen:,} results was a web page or cut-off JSON."
            )
            yield Value(
                ("tools", "*", "spec", "output"), {"not": {"type": "string", "pattern": DEBRIS}}, words
            )

    def of(self, name: str) -> Iterator[Value]:
        entry, results, contract = ("tools", pattern_for(name)), self._tools[name], self._contracts[name]
        if contract is not None:
            words = f"It fits {count(results.count, 'result')} from {count(results.runs, 'run')}."
            if results.runs < FEWEST_RUNS:
                words += f" No tool changed its type, in {self._later:,} later results."
            if results.outlined:
                words += f" Only the type and keys were kept of {results.outlined:,}."
            yield Value((*entry, "spec", "output"), contract, words)
        elif self._bars_debris and (results.are_text or results.are_biased):
            yield Value((*entry, "spec", "output"), True, "Its results may be any text.")
        if condition := self._error_when(results, typed=contract is not None and not results.are_text):
            own = results.errors.total()
            words = (
                f"Errors came as results: {own:,} of this tool's {own + results.count + results.unread:,}."
            )
            if not own:
                words = "It gave no error yet. With this, one will not be taken for a broken contract."
            yield Value((*entry, "error_when"), condition, words)

    def gaps(self) -> Iterator[str]:
        gaps: dict[str, list[str]] = {}
        for name, results in self._tools.items():
            if self._contracts[name] is None:
                gaps.setdefault(_gap(results), []).append(name)
        yield from (f"Contracts for tools {gap}: {', '.join(names)}." for gap, names in gaps.items())

    def _error_when(self, results: Results, *, typed: bool) -> str:
        if typed:  # A tool that has not failed yet will likely do so as the others do.
            signs = {"Error", *(s if s == ERROR_FIELD else s.split()[0].rstrip(":") for s in self._errors)}
        else:  # Good text may begin with such a word too, but hardly with its colon.
            signs = {sign for sign in results.errors if not sign.isalpha()}
        if not results.count:
            signs.discard(ERROR_FIELD)
        tests = (
            f"({sign})" if sign == ERROR_FIELD else f'text.startsWith("{sign}")' for sign in sorted(signs)
        )
        return " || ".join(tests)


def _gap(results: Results) -> str:
    if results.are_biased:
        return "whose results were not kept whole (see `telemetry.capture`)"
    if results.are_text or results.runs >= FEWEST_RUNS:
        return "whose results are text, or of several types"
    return f"with results in fewer than {FEWEST_RUNS} runs"
