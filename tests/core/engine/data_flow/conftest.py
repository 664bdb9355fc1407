from tests.core.engine.rules.conftest import agent, any_agent, wrapped  # noqa: F401
