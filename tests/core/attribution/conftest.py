from tests.core.cli.conftest import cli  # noqa: F401
