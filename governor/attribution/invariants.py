"""The bookkeeping of learnt invariants: a candidate is recorded in every run, and reported once it has support."""

from collections.abc import Iterable
from itertools import islice

from governor.attribution.baseline import FEW_RUNS, Baseline, Support
from governor.attribution.deviations import broken_invariant
from governor.attribution.profiles import Profile
from governor.records import Deviation

MAX_DISCOVERED = 32
"""How many new candidates of one kind a call may add."""


class InvariantCheck:
    """Checks one call. A candidate's name is its kind and its paths, so it holds no value."""

    def __init__(self, profile: Profile, own: Baseline, shared: Baseline, of_run: Iterable[str]) -> None:
        """`shared` may include a similar tool's runs. `of_run` are the candidates of this run's earlier calls."""
        self._profile, self._own, self._shared = profile, own, shared
        self._known = own.candidates.union(shared.candidates, of_run)
        self.deviations: list[Deviation] = []

    def candidates(self, kind: str, holding: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """The pairs of terms to test: those that were related in a recent run, and those `holding` now."""
        prefix = f"{kind} "
        known = (name.removeprefix(prefix).partition("|") for name in self._known if name.startswith(prefix))
        pairs = dict.fromkeys(sorted((left, right) for left, _, right in known))
        return [*pairs, *islice((pair for pair in holding if pair not in pairs), MAX_DISCOVERED)]

    def record(self, name: str, held: bool) -> bool:
        """Record a candidate's outcome, and return whether it was broken."""
        self._profile.checks[name] = held
        return not held

    def own(self, name: str) -> Support:
        return self._own.check_support(name)

    def shared(self, name: str) -> Support:
        return self._shared.check_support(name)

    def is_longest(self, path: str) -> bool:
        """Whether the list at `path` is at or above the top of its usual length."""
        usual = self._own.range(measure := f"rows {path}", FEW_RUNS)
        return usual is not None and self._profile.amounts[measure] >= usual.high

    def report(self, kind: str, strength: float, path: str, seen: str, usual: str, support: Support) -> None:
        self.deviations.append(broken_invariant(kind, strength, path, seen, usual, support))
