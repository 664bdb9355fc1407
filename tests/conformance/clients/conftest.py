import pytest

pytest.register_assert_rewrite("tests.conformance.clients.overspending")


@pytest.fixture(scope="session")
def _outcomes():
    return {}


@pytest.fixture
def outcome_of(_outcomes, provider):
    """`overspend`, run once for each case, since the tests and the table read the same outcomes."""
    from tests.conformance.clients.overspending import overspend

    def outcome(case):
        if case not in _outcomes:
            _outcomes[case] = overspend(case, provider)
        return _outcomes[case]

    return outcome
