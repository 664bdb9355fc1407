"""Sends model calls to a cheaper model while a cap is spent up to a threshold."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from governor.budget.caps import Cap, millionths
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard
from governor.engine.guards.budget import caps_with_top_ups, shared_caps_for_run
from governor.engine.policy import Policy
from governor.engine.recovery.switch import MODEL_SWITCHED, follows_failed_switch, switched_to
from governor.engine.recovery.wrap_up import is_last
from governor.failures.fault import Fault
from governor.protocol.model import Threshold
from governor.stores.base import Balance

MAX_KNOWN_BALANCES = 100_000


class Switch(NamedTuple):
    share: float
    target: str
    setting: str


class SwitchModel(Guard):
    """It goes by the balances that this process saw last, and checks again once the call has a hold."""

    id, setting = "SwitchModel", "budget.shared"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._caps, self._when_low = policy.caps, _when_low(policy)

    @staticmethod
    def applies(policy: Policy) -> bool:
        if policy.kind != "model" or not policy.protocol.enforces:
            return False
        return bool(_when_low(policy)) or any(each.use_model for cap in policy.caps.shared for each in cap.at)

    async def admit(self, attempt: Attempt) -> None:
        self.check(attempt)

    def check(self, attempt: Attempt) -> None:
        if attempt.embeds or follows_failed_switch(attempt):
            return
        current = switched_to(attempt)
        if current is None and attempt.replaces is not None and not is_last(attempt):
            return  # The fallback after a failure is not overruled.
        switch = max(self._reached(attempt), default=None)
        if switch is None:
            if current:
                raise Fault(MODEL_SWITCHED, "The balance is below its threshold again")
        elif switch.target != current and not f":{switch.target}".endswith(f":{self.name}"):
            if not attempt.call.observed:
                reason = f"{switch.share * 100:g}% of {switch.setting} is spent, so the call goes to {switch.target}"
                raise Fault(MODEL_SWITCHED, reason, resource=switch.target, setting=switch.setting)
            attempt.run.engine.warn_once(
                f"{self.name} cannot be switched to {switch.target} where it is called. Use gov.wrap(model)."
            )

    def _reached(self, attempt: Attempt) -> Iterator[Switch]:
        run = attempt.run
        balances = [
            (cap, Balance(cap.key, cap.limit, run.ledger.used(cap.key), 0))
            for cap in caps_with_top_ups(run, self._caps.per_run)
        ]
        for cap in shared_caps_for_run(attempt, self._caps.shared):
            if (known := run.engine.known_balances.get((cap.ledger, cap.key))) is not None:
                balances.append((cap, known if known.overridden else replace(known, limit=cap.limit)))
        for cap, balance in balances:
            for each in (*cap.at, *self._when_low):
                if each.use_model and balance.has_reached(millionths(each)):
                    yield Switch(each.share, each.use_model, cap.setting)


def note_balances(attempt: Attempt, balances: Mapping[Cap, Balance]) -> None:
    """Keep what the store has said of a call's shared caps, if they can switch its model."""
    if _guard_of(attempt) is not None:
        known = attempt.run.engine.known_balances
        if len(known) >= MAX_KNOWN_BALANCES:
            known.clear()
        known.update({(cap.ledger, cap.key): balance for cap, balance in balances.items()})


def recheck_model(attempt: Attempt, balances: Mapping[Cap, Balance]) -> None:
    """Raises the fault that switches the model, if the balances of its hold call for another."""
    if (guard := _guard_of(attempt)) is not None:
        note_balances(attempt, balances)
        guard.check(attempt)


def _guard_of(attempt: Attempt) -> SwitchModel | None:
    return next((each for each in attempt.guards.all if isinstance(each, SwitchModel)), None)


def _when_low(policy: Policy) -> tuple[Threshold, ...]:
    """`use_model` for BUDGET_LOW is a threshold on every cap."""
    spec, share = policy.first_action("BUDGET_LOW"), policy.protocol.config.budget.warn_at
    return (
        (Threshold.model_construct(share=share, use_model=spec.target),) if spec.action == "use_model" else ()
    )
