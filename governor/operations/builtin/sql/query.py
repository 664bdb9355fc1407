"""`sql_query`: runs one statement on one of several named databases."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from governor.operations.builtin.cancellation import Canceller
from governor.operations.builtin.common import BuiltinOperation, OperationSettings
from governor.operations.execution import on_own_thread, seconds_allowed

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine


_SCALARS = ["string", "number", "boolean", "null"]


class sql_query(BuiltinOperation):
    """An operation that runs SQL. A call takes `query`, `params` and `database`; its data is a list of row dicts.

    Args:
        databases: A SQLAlchemy URL or Engine for each name.
        read_only: Enforced by the database, on SQLite and PostgreSQL. With False, statements are committed.
        max_rows: A longer result is a failure, and is never truncated.
        settings: Attributes of `AtomicOperation`, such as `name` and `timeout_seconds`.

    Invalid settings raise `ProtocolError`. A call fails with TOOL_CALL_INVALID for a forbidden write or a missing
    parameter, OUTPUT_INVALID for too many rows, TIMEOUT or NETWORK_ERROR if the database is slow or unreachable,
    and EXECUTION_ERROR for its other errors.
    """

    name = "sql_query"
    output_schema: Any = {"type": "array", "items": {"type": "object"}}  # noqa: RUF012
    timeout_seconds = 30

    def __init__(
        self,
        databases: Mapping[str, str | URL | Engine],
        *,
        read_only: bool = True,
        max_rows: int = 1000,
        **settings: Unpack[OperationSettings],
    ) -> None:
        super().__init__(settings)
        if find_spec("sqlalchemy") is None:
            raise self._config_error("it needs the extra `sql`. Run: pip install sqlalchemy")
        from governor.operations.builtin.sql.connection import SqlDatabase

        if not (isinstance(databases, Mapping) and databases and all(isinstance(n, str) for n in databases)):
            raise self._config_error(
                "it takes databases by name, as in sql_query({'shop': 'sqlite:///shop.db'})."
            )
        if not isinstance(read_only, bool):
            raise self._config_error(f"`read_only` is True or False, not {read_only!r}.")
        self.idempotent = self._read_only = read_only
        self._max_rows = self._validate_limit("max_rows", max_rows)
        self._databases: dict[str, SqlDatabase] = {}
        for name, target in databases.items():
            try:
                self._databases[name] = SqlDatabase(target, read_only=read_only)
            except ValueError as error:
                raise self._config_error(f"the database {name!r}: {error}") from None
        listed = ", ".join(f"{name} ({each.dialect})" for name, each in self._databases.items())
        self.description = settings.get("description") or (
            f"Run one {'read-only SQL query' if read_only else 'SQL statement'}. "
            f"Gives a list of at most {max_rows} rows. Databases: {listed}."
        )
        self.input_schema = {
            "type": "object",
            "properties": {
                "query": {
                    "type": "string",
                    "contentMediaType": "application/sql",
                    "description": "SQL, with :name for each value in params",
                },
                "params": {
                    "type": ["object", "null"],
                    "additionalProperties": {"type": [*_SCALARS, "array"], "items": {"type": _SCALARS}},
                },
                "database": {"type": "string", "enum": list(databases)},
            },
            "required": ["query"] if len(databases) == 1 else ["query", "database"],
            "additionalProperties": False,
        }

    def run(self, **args: Any) -> list[dict[str, Any]]:
        return self._query(Canceller(seconds_allowed()), **args)

    async def arun(self, **args: Any) -> list[dict[str, Any]]:
        canceller = Canceller(seconds_allowed())
        try:
            return await on_own_thread(lambda: self._query(canceller, **args))
        finally:
            canceller.cancel()  # If the task was cancelled, so is the statement.

    def _query(
        self,
        canceller: Canceller,
        query: str,
        params: Mapping[str, Any] | None = None,
        database: str | None = None,
    ) -> list[dict[str, Any]]:
        selected = self._databases[next(iter(self._databases)) if database is None else database]
        return selected.execute(query, params or {}, self._max_rows, canceller)
