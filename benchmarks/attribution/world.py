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
class Fault:
    kind: str
    site: str
    """The name of the step that gets it."""
    skip: int
    """The calls of that name that are left alone first."""
    struck = False
    args: Any = None
    """Those of the call that it struck, where a run has several."""


class World:
    """One deployment. How large and how steady its data is depends on the seed."""

    def __init__(self, seed: int) -> None:
        self.seed, self.rng, self.clock = seed, random.Random(seed), FakeClock()
        self.spread = self.rng.uniform(0.05, 0.4)
        self.size = self.rng.choice([20, 60, 150])
        self.subjects = self.rng.choice([30, 1_000, 100_000])
        """How many customers or questions there are, and so how often one comes again."""
        self.fault: Fault | None = None
        self.model_calls = 0
        self._past: defaultdict[str, list[Any]] = defaultdict(list)
        self._fresh: dict[str, Any] = {}

    def next_run(self, fault: Fault | None) -> None:
        for site, data in self._fresh.items():
            self._past[site].append(data)
        self.fault, self.model_calls, self._fresh = fault, 0, {}
        self.clock.sleep(3600)

    def about(self, *key: object) -> random.Random:
        """Facts that stay the same from run to run, in whatever order the threads ask."""
        return random.Random(repr((self.seed, *key)))

    def lately(self, *key: object) -> random.Random:
        """Facts that are new in each run."""
        return self.about(len(max(self._past.values(), key=len, default=())), *key)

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

    def stamp(self, rng: random.Random) -> str:
        return datetime.fromtimestamp(int(self.clock.now() - rng.uniform(0, 3600)), UTC).isoformat()

    def gives(self, site: str, data: Any, args: Any = None) -> Any:
        """What a step returns: `data`, after a delay, unless the fault strikes here."""
        rng = self.lately("gives", site, args)
        time.sleep(0.2 if rng.random() < 0.004 else rng.lognormvariate(-7.5, 0.8))
        self._fresh[site] = data
        if (fault := self.strikes(site)) is None:
            return data
        if fault.kind == "stale result":
            bad = rng.choice(self._past[site][-72:] or [data])
        else:
            FAULTS[fault.kind](bad := copy.deepcopy(data), rng)
        fault.struck, fault.args = bad != data, args
        return bad

    def strikes(self, site: str) -> Fault | None:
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
IN_RESULTS = (*list(FAULTS)[:6], "stale result")
INVENTED, MIXED_UP = "invented argument", "a real but wrong argument"
SUBTLE = (*list(FAULTS)[6:], MIXED_UP)
"""Faults within the natural variance, which are reported apart to show what is not seen."""
