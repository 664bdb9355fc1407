"""Made-up business data with natural variance, and the faults that are injected into it."""

import copy
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from governor.testing import FakeClock

Rows = list[dict[str, Any]]
_WORDS = "refund delay invoice parcel account window supplier credit stock return policy limit notice".split()  # noqa: SIM905
UNITS = (100, 1000, 1 / 100, 1 / 1000, 60, 1 / 60, 3.28, 2.2)
"""Cents, thousands, minutes, feet and pounds."""


@dataclass
class FaultInjection:
    kind: str
    site: str
    """The name of the step to inject it into."""
    skip: int
    """How many calls of that step run normally first."""
    applied = False
    args: Any = None
    """The arguments of the affected call, to identify it among several."""


class Simulation:
    """One simulated deployment. The size and variance of its data depend on the seed."""

    def __init__(self, seed: int) -> None:
        self.seed, self.rng, self.clock = seed, random.Random(seed), FakeClock()
        self.spread = self.rng.uniform(0.05, 0.4)
        self.size = self.rng.choice([20, 60, 150])
        self.subjects = self.rng.choice([30, 1_000, 100_000])
        """The number of distinct customers or questions, which sets how often one repeats."""
        self.fault: FaultInjection | None = None
        self.model_calls = 0
        self._past: defaultdict[str, list[Any]] = defaultdict(list)
        self._latest: dict[str, Any] = {}

    def next_run(self, fault: FaultInjection | None) -> None:
        for site, data in self._latest.items():
            self._past[site].append(data)
        self.fault, self.model_calls, self._latest = fault, 0, {}
        self.clock.sleep(3600)

    def stable_rng(self, *key: object) -> random.Random:
        """Generates data that is the same in every run, whatever the order of the threads."""
        return random.Random(repr((self.seed, *key)))

    def per_run_rng(self, *key: object) -> random.Random:
        """Generates data that is new in each run."""
        return self.stable_rng(len(max(self._past.values(), key=len, default=())), *key)

    def count(self, rng: random.Random, typical: float) -> int:
        return max(1, round(typical * rng.lognormvariate(0, self.spread)))

    def sales(self, rng: random.Random, typical: float) -> Rows:
        return [
            {
                "id": f"S{rng.randrange(10**7):07}",
                "amount": round(rng.lognormvariate(math.log(40), 0.8), 2),
                "quantity": 1 + int(rng.expovariate(0.7)),
                "status": rng.choices(["paid", "open", "void"], [85, 10, 5])[0],
                "note": text(rng, 5) if rng.random() < 0.3 else None,
                **({"coupon": rng.choice(_WORDS)} if rng.random() < 0.05 else {}),
            }
            for _ in range(self.count(rng, typical))
        ]

    def timestamp(self, rng: random.Random) -> str:
        return datetime.fromtimestamp(int(self.clock.now() - rng.uniform(0, 3600)), UTC).isoformat()

    def respond(self, site: str, data: Any, args: Any = None) -> Any:
        """Return `data` after a delay, with the fault applied if it is due here."""
        rng = self.per_run_rng("gives", site, args)
        time.sleep(0.2 if rng.random() < 0.004 else rng.lognormvariate(-7.5, 0.8))
        self._latest[site] = data
        if (fault := self.due_fault(site)) is None:
            return data
        if fault.kind == "stale result":
            bad = rng.choice(self._past[site][-72:] or [data])
        else:
            FAULTS[fault.kind](bad := copy.deepcopy(data), rng)
        fault.applied, fault.args = bad != data, args
        return bad

    def due_fault(self, site: str) -> FaultInjection | None:
        if self.fault is None or self.fault.site != site:
            return None
        self.fault.skip -= 1
        return self.fault if self.fault.skip == -1 else None


def text(rng: random.Random, words: float) -> str:
    return " ".join(rng.choices(_WORDS, k=max(1, round(words * rng.lognormvariate(0, 0.5)))))


def number(value: Any) -> float:
    """Reads a number as careless code does, which is what keeps a fault silent."""
    return value if isinstance(value, int | float) else 0


def _table(data: Any) -> list[Any]:
    return data if isinstance(data, list) else next((v for v in data.values() if isinstance(v, list)), [])


def _column(data: Any, rng: random.Random, kinds: Any) -> tuple[Rows, str]:
    """The records in a result, and one of the fields that they all have with a value of these kinds."""
    records = _table(data) or ([data] if isinstance(data, dict) else [])
    if records and len(records[0]) == 1:
        records = [inner for inner in records[0].values() if isinstance(inner, dict)]
    keys = [
        key for key in (records[0] if records else ()) if all(isinstance(r.get(key), kinds) for r in records)
    ]
    return (records, rng.choice(keys)) if keys else ([], "")


def _keep(low: float, high: float) -> Callable[[Any, random.Random], None]:
    def cut(data: Any, rng: random.Random) -> None:
        rows = _table(data)
        del rows[math.ceil(len(rows) * rng.uniform(low, high)) :]

    return cut


def _empty(data: Any, rng: random.Random) -> None:
    records, key = _column(data, rng, str | int | float)
    share = rng.choice([0.7, 1, 1])
    for record in records:
        if rng.random() < share:
            record[key] = "" if isinstance(record[key], str) else None


def _retype(data: Any, rng: random.Random) -> None:
    records, key = _column(data, rng, int | float)
    for record in records:
        record[key] = str(record[key])


def _scale(factors: tuple[float, ...]) -> Callable[[Any, random.Random], None]:
    def scale(data: Any, rng: random.Random) -> None:
        (records, key), factor = _column(data, rng, float), rng.choice(factors)
        for record in records:
            record[key] *= factor

    return scale


def _rename(data: Any, rng: random.Random) -> None:
    records, key = _column(data, rng, str | int | float)
    for record in records:
        record[f"{key}_new"] = record.pop(key)


FAULTS: dict[str, Callable[[Any, random.Random], None]] = {
    "few rows": _keep(0.02, 0.25),
    "no rows": _keep(0, 0),
    "empty values": _empty,
    "changed type": _retype,
    "changed unit": _scale(UNITS),
    "renamed key": _rename,
    "a third of the rows lost": _keep(0.67, 0.67),
    "values off by a fifth": _scale((0.8, 1.2)),
}
RESULT_FAULTS = (*list(FAULTS)[:6], "stale result")
INVENTED_ARGUMENT, WRONG_ARGUMENT = "invented argument", "a real but wrong argument"
SUBTLE_FAULTS = (*list(FAULTS)[6:], WRONG_ARGUMENT)
"""Faults within the natural variance. They are reported separately, to show what is not detected."""
