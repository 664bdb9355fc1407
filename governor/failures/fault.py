"""A failure inside a step, before the protocol has decided what follows."""

from dataclasses import dataclass


@dataclass(eq=False)
class Fault(Exception):
    code: str
    message: str
    detail: str = ""
    """Text from outside, such as an error's own words. The model reads it; the record redacts it."""
    native: bool = False
    """It would happen unwrapped too, so it propagates unchanged unless the protocol names its code."""
    resource: str = ""
    retry_after: float | None = None
    retry_at_once: bool = False
    """Governor itself caused it, and another attempt will do better."""
    shortfall: tuple[str, int] | None = None
    """For a spent budget that a person may top up: the unit, and an amount that would let the call run."""
    affordable_input: float | None = None
    """For a call that a cap refused: the share of its input that the cap could pay for, beside a reply."""
    keeps_result: bool = False
    """A warning that no action may answer by discarding the result."""
    advisory: bool = False
    """It breaks no rule of the protocol, so it is only recorded, as a warning, whatever its code leads to."""
    guard: str = ""
    """The guard that refused the call, which a person's approval waives."""
    setting: str = ""
    """The protocol's key that it breaks, where its guard enforces several."""
    transitioned: bool = False
    """Its transition has been applied, which happens once."""
    declined: bool = False
    """A person has already been asked about it, and said no."""
    fallback_interrupted: bool = False
    """Its fallback call paused or stopped the run."""
