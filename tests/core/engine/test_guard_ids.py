"""Pending approvals store these ids. Add to the list, and never change or remove one."""

from governor.engine.guards import GUARDS

IDS = """
Labelled Deadline Listening OwedCall Refusals OutOfReach Listed AllowedInState Reachable Probed
DenyContent ContentSources
Pinned CircuitBreaker InputContract ReportedError Domains OutputContract ThreadKnown After Grounded
Requires Ensures Repeats CallsLeft Approval OwedQuestion CallLimit Withholding ModelSpending
ToolSpending Concurrency RateLimit ShadowTimeout ServiceLevel Remembering Consequences
ParsedArguments TrackTaint
RepeatedAnswers
LastCall ModelBreaker SwitchModel
ServerOutputSchema
"""


def test_each_guard_has_its_own_released_id():
    assert sorted(guard.id for guard in GUARDS) == sorted(IDS.split())
