from tests.rules.conftest import agent, any_agent, wrapped  # noqa: F401
