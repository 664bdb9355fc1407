"""Reads the balances of shared caps as public records."""

import json
from collections.abc import Mapping
from dataclasses import replace

from governor.budget.caps import Cap, merge_caps, shared_caps
from governor.errors import ProtocolError
from governor.protocol import Protocol
from governor.records import CapBalance
from governor.stores.base import UNKNOWN_LIMIT, Balance, BalanceId, Store
from governor.util.units import from_units


def describe_balance(ledger: str, balance: Balance) -> CapBalance:
    """A limit that is unknown is given as 0."""
    per, owner, window, unit = json.loads(balance.key)
    return CapBalance(
        ledger=ledger,
        per=per,
        owner=owner,
        window=window or None,
        unit=unit,
        total=from_units(unit, max(balance.limit, 0)),
        spent=from_units(unit, balance.spent),
        held=from_units(unit, balance.held),
        left=from_units(unit, max(balance.limit - balance.spent - balance.held, 0)),
        resets_at=balance.resets_at,
    )


def read_balances(store: Store, protocol: Protocol, labels: Mapping[str, str]) -> list[CapBalance]:
    """The balances of the protocol's caps that `labels` name an owner for, and of those on a whole ledger.

    Raises `ProtocolError` if labels are given and none names an owner, and `StoreError`.
    """
    declared = list(shared_caps(protocol))
    owner_labels = dict.fromkeys(cap.per or "" for cap in declared if cap.per != "task")
    if labels and owner_labels and labels.keys().isdisjoint(owner_labels):
        wanted = " or ".join(f"{name}=..." for name in owner_labels)
        raise ProtocolError(f"No shared cap is per {' or '.join(labels)}. Call gov.balances with {wanted}.")
    owners = (cap.ledger if cap.per == "task" else labels.get(cap.per or "") for cap in declared)
    caps = [cap.for_owner(owner, labels) for cap, owner in zip(declared, owners, strict=True) if owner]
    stored: dict[tuple[str, str], Balance] = {}
    for ledger in {cap.ledger for cap in caps}:
        ids = [BalanceId(cap.key, cap.window) for cap in caps if cap.ledger == ledger]
        stored |= {(ledger, each.key): each for each in store.read_balances(ledger, ids)}
    caps = merge_caps(replace(cap, limit=_limit(cap, stored[cap.ledger, cap.key], labels)) for cap in caps)
    return [
        describe_balance(cap.ledger, replace(stored[cap.ledger, cap.key], limit=cap.limit)) for cap in caps
    ]


def _limit(cap: Cap, stored: Balance, labels: Mapping[str, str]) -> int:
    """Without the label that chooses it, the limit is that of the owner's last call in this window."""
    unchosen = cap.by_label is not None and cap.by_label.by not in labels
    return stored.limit if stored.overridden or (unchosen and stored.limit != UNKNOWN_LIMIT) else cap.limit
