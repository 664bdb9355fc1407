"""Guards for `deny_content`."""

from governor.detectors.scanner import Scanner
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard
from governor.engine.policy import Policy
from governor.failures.fault import Fault
from governor.util.serialization import canonical_json, maybe_parse_json
from governor.util.text_index import json_leaves

_DESCRIPTIONS = {
    "secrets": "a secret",
    "payment_cards": "a payment card number",
    "emails": "an email address",
    "ibans": "an IBAN",
    "us_ssns": "a US Social Security number",
}
_DEPEND_ON_CONTEXT = ("secrets", "us_ssns")
"""Their values may be known only by a name beside them, so the run's redactor is told of each."""
_MASKED_LENGTHS = range(4, 500)


class DenyContent(Guard):
    id, setting = "DenyContent", "{entry}.constraints.deny_content"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._scanners = {each: Scanner([each]) for each in self.constraints.deny_content}

    async def admit(self, attempt: Attempt) -> None:
        call = attempt.call
        # A parsed argument may hide its value, as a SecretStr does, so those that were sent count too.
        forms = {canonical_json(call.args), canonical_json(call.sent_args)}
        if None in forms:
            raise self.invalid_call(f"The arguments of {self.name} are nested too deeply for deny_content")
        if (
            fault := self.check(attempt, [each.decode() for each in sorted(filter(None, forms))])
        ) is not None:
            raise fault

    def check(self, attempt: Attempt, texts: list[str]) -> Fault | None:
        """The refusal, if one of these JSON texts holds denied content. It never quotes that."""
        found: dict[str, list[str]] = {}
        for kind, scanner in self._scanners.items():
            if values := [
                value for text in texts for match in scanner.find_in_json(text) for value in match.found
            ]:
                found[kind] = [str(leaf) for value in values for leaf in _leaves(value)] or values
        if not found:
            return None
        run = attempt.run
        known = (value for kind in _DEPEND_ON_CONTEXT for value in found.get(kind, ()))
        with run.lock:
            run.redactor = run.redactor.with_values(value for value in known if len(value) in _MASKED_LENGTHS)
        return self.refusal({kind: run.content_sources.first_with(each[0]) for kind, each in found.items()})

    def refusal(self, sources: dict[str, str | None]) -> Fault:
        """`sources` has where each kind of content came from, if that is known."""
        parts = [describe(kind) + (f" from {source}" if source else "") for kind, source in sources.items()]
        held = " and ".join(dict.fromkeys(parts))
        return self.invalid_call(
            f"The arguments of {self.name} hold {held}, which deny_content forbids. Leave it out"
        )


def describe(kind: str) -> str:
    """A pattern is not quoted, since it may spell out what it protects."""
    return _DESCRIPTIONS.get(kind, "text that matches a denied pattern")


def _leaves(value: str) -> list[str | int | float]:
    return list(json_leaves(maybe_parse_json(value.strip("'")))) if value[0] in "\"'[{" else [value]


class TrackContentSources(Guard):
    id = "ContentSources"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind != "node" and bool(policy.protocol.denied_content)

    async def admit(self, attempt: Attempt) -> None:
        if self.kind == "model" and attempt.input.data is not None:
            attempt.run.content_sources.add(None, attempt.input.data)

    async def settle(self, attempt: Attempt) -> None:
        if self.kind == "model" or not attempt.executed:
            return
        if attempt.mcp_result is not None:
            data = canonical_json(attempt.values())
        elif (output := attempt.output) is not None and not (output.opaque and output.data is None):
            data = output.data or canonical_json(attempt.value())
        else:
            data = None if attempt.error is None else canonical_json(str(attempt.error))
        if data is not None:
            attempt.run.content_sources.add(attempt.id, data)
