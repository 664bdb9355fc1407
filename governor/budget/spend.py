"""The rows in which a call's spending is recorded, and the batches for calls that have no shared cap.

A call is added to one row in each of several series: one without labels, one for each label, and one for some
pairs of labels. So a report by tenant reads no more rows for there being a label such as a request id.
"""

import functools
import json
import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple, Self

from governor.errors import StoreError
from governor.protocol import Protocol
from governor.protocol.model import ByLabel
from governor.stores.base import SpendEntry, SpendKey, SpendTotals
from governor.stores.client import StoreClient
from governor.stores.common import day_from_number
from governor.stores.keys import make_key
from governor.telemetry.logs import log
from governor.util.threads import after_fork

ENTRIES_PER_BATCH = 200
MAX_SUMS = 100_000
"""Beyond this many sums, which takes an outage, a call is summed under only its exact labels."""


class KeptLabels(NamedTuple):
    """Which labels the rows of spending have."""

    exact: frozenset[str]
    """Kept with any number of values."""
    paired: frozenset[str]
    """Also kept together with each other label."""
    others: bool
    """Whether all others are kept too, in bounded rows."""

    @classmethod
    def of(cls, protocol: Protocol) -> Self:
        budget = protocol.budget
        paired = frozenset((*(cap.per for cap in budget.shared), *(budget.spend_labels or ())))
        limits = (limit for cap in budget.shared for limit in (cap.total, cap.max_tokens, cap.credits))
        exact = paired | {limit.by for limit in limits if isinstance(limit, ByLabel)}
        return cls(exact, paired, budget.spend_labels is None)


class Payer(NamedTuple):
    """What a charge is recorded under."""

    task: str | None
    model: str | None
    labels: tuple[tuple[str, str], ...]
    kept: KeptLabels


class UnheldCharge(NamedTuple):
    """What a call cost that had no hold in a ledger."""

    payer: Payer
    amounts: Mapping[str, int]
    estimated: bool
    time: float


class RowName(NamedTuple):
    """What a row's name holds, as a JSON list. This is a stored format."""

    values: list[str | None]
    """Those of its series' labels, or `None` for a label that had too many values."""
    task: str | None
    model: str | None
    counted: bool
    """False if a report over all ledgers counts the same calls in another."""
    finer: list[str]
    """Each label that, added to those of this series, gives another series that has the same calls."""

    def __str__(self) -> str:
        return json.dumps(self, separators=(",", ":"))


def series_name(labels: Iterable[str]) -> str:
    return make_key(*sorted(labels))


@functools.lru_cache(maxsize=1024)
def spend_keys(payer: Payer, *, counted: bool = True) -> tuple[SpendKey, ...]:
    """The rows that a charge is added to."""
    kept = payer.kept
    labels = {name: value for name, value in sorted(payer.labels) if kept.others or name in kept.exact}
    pairs = [pair for pair in combinations(labels, 2) if not kept.paired.isdisjoint(pair)]
    series: dict[tuple[str, ...], list[str]] = {(): list(labels), **{(name,): [] for name in labels}}
    for first, second in pairs:
        series[first, second] = []
        series[first,].append(second)
        series[second,].append(first)
    keys = []
    for names, finer in series.items():
        row = RowName([labels[name] for name in names], payer.task, payer.model, counted, finer)
        overflow = row._replace(values=[labels[name] if name in kept.exact else None for name in names])
        keys.append(SpendKey(series_name(names), str(row), None if overflow == row else str(overflow)))
    return tuple(keys)


def spend_totals(amounts: Mapping[str, int], *, estimated: bool) -> SpendTotals:
    """For one call that cost `amounts`, by unit."""
    usd = amounts.get("usd", 0)
    return SpendTotals(
        usd, usd if estimated else 0, 0, amounts.get("tokens", 0), amounts.get("credits", 0), 1
    )


class SpendBuffer:
    """Keeps the charges that no ledger has recorded, until the recorder's thread writes their sums."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._reset()
        after_fork(self, SpendBuffer._reset)

    def _reset(self) -> None:
        self.charges: deque[UnheldCharge] = deque()
        """A caller only appends to this."""
        self._lock = threading.Lock()
        self._sums: dict[tuple[Payer, int], SpendTotals] = {}
        """By payer and day."""
        self._unsent: deque[tuple[str, list[SpendEntry]]] = deque()
        """Batches by ledger. One that has failed may have been stored, so it is sent again unchanged."""
        self._writer, self._sequence = os.urandom(12).hex(), 0

    def flush(self) -> None:
        """Write all the charges. Raises `StoreError`, and then keeps what is left."""
        with self._lock:
            while self.charges:
                self._add(*self.charges.popleft())
            self._send()
            self._unsent.extend(_batches(self._sums))
            self._sums = {}
            self._send()

    def close(self) -> None:
        try:
            self.flush()
        except StoreError:
            unsent = (entry.totals for _, entries in self._unsent for entry in entries)
            calls = sum(totals.calls for totals in (*unsent, *self._sums.values()))
            log.error("The spending of %d calls could not be stored, so `governor spend` lacks it.", calls)
            self._reset()

    def _add(self, payer: Payer, amounts: Mapping[str, int], estimated: bool, time: float) -> None:
        if len(self._sums) >= MAX_SUMS:
            payer = payer._replace(labels=tuple(each for each in payer.labels if each[0] in payer.kept.exact))
        key = payer, int(time // 86400)
        self._sums[key] = spend_totals(amounts, estimated=estimated).plus(self._sums.get(key, SpendTotals()))

    def _send(self) -> None:
        while self._unsent:
            ledger, entries = self._unsent[0]
            self._client.call(self._client.store.add_spend, ledger, self._writer, self._sequence, entries)
            self._unsent.popleft()
            self._sequence += 1


def _batches(pending: Mapping[tuple[Payer, int], SpendTotals]) -> Iterator[tuple[str, list[SpendEntry]]]:
    by_task = defaultdict(list)
    for (payer, day), totals in pending.items():
        by_task[payer.task or ""].append(SpendEntry(spend_keys(payer), totals, day_from_number(day)))
    for task, entries in by_task.items():
        for start in range(0, len(entries), ENTRIES_PER_BATCH):
            yield task, entries[start : start + ENTRIES_PER_BATCH]
