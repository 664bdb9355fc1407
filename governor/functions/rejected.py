"""A call that a framework has answered itself, because its arguments do not fit the function."""

from typing import Any

from governor.adapter import Call
from governor.engine.open_calls import OpenCall
from governor.records import Kind


class RejectedCall(Call):
    """It is a step all the same, so that it is on record and counts as a refusal."""

    kind: Kind = "tool"

    def __init__(self, request: OpenCall, violation: str) -> None:
        self.call_id, self.name, self.args = request.call
        self.requested_by = request.step
        self.rejection = f"Its framework rejected the arguments of {self.name}: {violation}"

    def run(self) -> Any:
        """Only a person's approval gets this far, and the model has already been answered."""
        raise ValueError(self.rejection)

    async def arun(self) -> Any:
        return self.run()
