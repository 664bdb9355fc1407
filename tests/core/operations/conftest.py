import pytest

from governor import Governor


@pytest.fixture
def call(drive):
    """Calls an operation directly, sync or async."""
    return lambda operation, /, **args: (
        drive.run(operation.acall(**args)) if drive.is_async else operation(**args)
    )


@pytest.fixture
def failure(call):
    """The code and message of a call that must fail."""

    def failure(operation, /, **args):
        answer = call(operation, **args)
        assert answer.keys() == {"status", "code", "error_message"}, answer
        assert answer["status"] == "error"
        return f"{answer['code']} {answer['error_message']}"

    return failure


@pytest.fixture
def governor():
    made = []

    def governor(protocol=None, store="memory://"):
        made.append(Governor(protocol, store=store))
        return made[-1]

    yield governor
    for gov in made:
        gov.close()
