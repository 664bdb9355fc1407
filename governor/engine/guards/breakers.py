"""Circuit breakers, whose state all the processes of a task share."""

from abc import abstractmethod
from typing import NamedTuple, cast

from governor.adapter.calls import ModelCall
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard, handle_store_error
from governor.engine.policy import Policy
from governor.errors import StoreError
from governor.events import CircuitClosedEvent, CircuitOpenedEvent
from governor.failures.codes import OUTAGE_CODES
from governor.failures.fault import Fault
from governor.health.circuit_breaker import BreakerState
from governor.health.probes import PROBING
from governor.health.repository import ToolRecordRepository
from governor.protocol.model import CircuitBreaker
from governor.stores.base import Claim
from governor.stores.keys import make_key


class Circuit(NamedTuple):
    """One breaker, and where it is stored."""

    name: str
    settings: CircuitBreaker
    states: ToolRecordRepository[BreakerState]
    trial_slot: str


class CircuitBreakerGuard(Guard):
    """The trial call takes a slot, which is freed when the call ends or its process dies."""

    @abstractmethod
    def circuit(self, attempt: Attempt) -> Circuit: ...

    @abstractmethod
    def failed(self, attempt: Attempt) -> bool | None:
        """`None` where the attempt says nothing about an outage."""

    @abstractmethod
    def refusal(self, reason: str, retry_after: float | None = None) -> Fault: ...

    def note_state(self, attempt: Attempt, state: BreakerState | None) -> None:
        """The breaker has been read or changed."""

    async def admit(self, attempt: Attempt) -> None:
        circuit = self.circuit(attempt)
        try:
            if PROBING.get() or (state := await self._half_open_state(attempt, circuit)) is None:
                return
            slot = attempt.run.new_shared_hold()
            attempt.guard_state[self] = slot, False
            if await slot.take(attempt.driver, [Claim(circuit.trial_slot, 1, 1, spends=False)]):
                raise self.refusal(f"{state.reason}, and another call is trying it")
            # Another trial may have ended between the two requests.
            attempt.guard_state[self] = slot, await self._half_open_state(attempt, circuit) is not None
        except StoreError as error:
            handle_store_error(attempt, "its circuit_breaker", error)

    async def _half_open_state(self, attempt: Attempt, circuit: Circuit) -> BreakerState | None:
        """`None` if the breaker is closed. Refuses the call if it is too early for a trial."""
        engine = attempt.run.engine
        if engine.client.down and not attempt.run.protocol.fails_closed:
            raise StoreError(f"The store {engine.store} is down.")
        state = await engine.client.acall(attempt.driver, circuit.states.get, circuit.name)
        self.note_state(attempt, state)
        if state is None or state.open_until is None:
            return None
        if wait := state.seconds_until_trial(engine.clock.now()):
            raise self.refusal(state.reason, wait)
        return state

    async def settle(self, attempt: Attempt) -> None:
        slot, is_trial = attempt.guard_state.get(self, (None, False))
        try:
            if (failed := self.failed(attempt)) is not None and not PROBING.get():
                await attempt.run.engine.client.atry_call(
                    attempt.driver, self._count, attempt, failed, is_trial
                )
        finally:
            if slot is not None:
                await slot.settle(attempt.driver, {})

    def _count(self, attempt: Attempt, failed: bool, is_trial: bool) -> None:
        run, circuit = attempt.run, self.circuit(attempt)

        def add(old: BreakerState | None) -> BreakerState | None:
            now = run.engine.clock.now()
            return (old or BreakerState()).with_call(circuit.settings, now, failed=failed, trial=is_trial)

        old, new = circuit.states.update(circuit.name, add)
        self.note_state(attempt, new)
        was_open = old is not None and old.open_until is not None
        if new is not None and new.open_until is not None and not was_open:
            run.emit(CircuitOpenedEvent, kind=self.kind, target=circuit.name, failures=new.failures)
        elif new is None and was_open:
            run.emit(CircuitClosedEvent, kind=self.kind, target=circuit.name)


class ModelBreaker(CircuitBreakerGuard):
    """Each model of each provider has its own breaker."""

    id, setting = "ModelBreaker", "llm.circuit_breaker"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._settings = cast(CircuitBreaker, policy.protocol.config.llm.circuit_breaker)

    @classmethod
    def applies(cls, policy: Policy) -> bool:
        return policy.kind == "model" and super().applies(policy)

    def circuit(self, attempt: Attempt) -> Circuit:
        provider = cast(ModelCall, attempt.call).provider
        name = f"{provider}:{self.name}" if provider else self.name
        return Circuit(
            name, self._settings, attempt.run.engine.health.model_breakers, make_key("model trial", name)
        )

    def failed(self, attempt: Attempt) -> bool | None:
        if not attempt.executed or attempt.would_refuse:
            return None
        if attempt.reply is not None and attempt.error is None:
            return None if attempt.reply.free else False  # Even a malformed reply shows that the model is up.
        return True if attempt.fault is not None and attempt.fault.code in OUTAGE_CODES else None

    def refusal(self, reason: str, retry_after: float | None = None) -> Fault:
        return Fault("MODEL_UNAVAILABLE", f"{self.name} is unavailable: {reason}", retry_after=retry_after)
