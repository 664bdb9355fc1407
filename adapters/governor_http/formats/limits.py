"""Reads and lowers a request's output limit, wherever in the body its API keeps it."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from governor_http.formats.values import as_count, dig

KeyPath = tuple[str | int, ...]


class OutputLimit:
    def __init__(
        self,
        body: dict[str, Any],
        paths: Sequence[KeyPath],
        *,
        thinking: Iterable[KeyPath] = (),
        min_thinking: int = 1,
        min_tokens: int = 1,
        default: int | None = None,
    ) -> None:
        """`paths` are where the limit may be. The first is used if the body has none, when `default` applies.

        `thinking` are where a thinking budget may be. It is a part of the limit, and at least `min_thinking`.
        """
        self._body, self._all_paths = body, paths
        self._paths = [path for path in paths if dig(body, *path) is not None]
        self._budgets = {path: budget for path in thinking if (budget := as_count(dig(body, *path)))}
        self._min_thinking = min([min_thinking, *self._budgets.values()])
        # Servers differ in which of two keys they obey. Zero and below mean no limit.
        limits = [as_count(dig(body, *path)) for path in self._paths]
        self.tokens = default if not limits else max(limits) if all(limits) else None
        if self._budgets:
            min_tokens = max(min_tokens, self._min_thinking + max(self._min_thinking // 4, 1))
        self.min_tokens = min(min_tokens, self.tokens or min_tokens)

    def lower(self, tokens: int) -> None:
        """Limit the output to `tokens`. Thinking gets at most three quarters, to leave room for an answer."""
        if self.tokens is not None and self.tokens <= tokens:
            return
        for *parents, key in self._all_paths:
            if isinstance(parent := dig(self._body, *parents), dict) and parent.get(key) is None:
                parent.pop(key, None)  # Even a null second key may be refused.
        for path in self._paths or self._all_paths[:1]:
            self._set(path, min(as_count(dig(self._body, *path)) or tokens, tokens))
        for path, budget in self._budgets.items():
            self._set(path, min(budget, max(tokens * 3 // 4, self._min_thinking)))

    def _set(self, path: KeyPath, value: int) -> None:
        parent: Any = self._body
        for step, following in pairwise(path):
            if isinstance(following, str) and not isinstance(dig(parent, step), dict):
                parent[step] = {}
            parent = parent[step]
        parent[path[-1]] = value
