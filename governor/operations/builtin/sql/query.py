"""`sql_query`: one statement on one of some named databases."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from governor.operations.builtin.cancellation import Cutoff
from governor.operations.builtin.common import Builtin, Settings
from governor.operations.execution import on_own_thread, seconds_allowed

if TYPE_CHECKING:
    from sqlalchemy import URL, Engine


_SCALAR = ["string", "number", "boolean", "null"]


class sql_query(Builtin):
    """An operation that takes a `query`, its `params` and a `database`, and gives a list of rows as dicts.

    `databases` has a SQLAlchemy URL or Engine for each name. More than `max_rows` rows is a failure.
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
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(settings)
        if find_spec("sqlalchemy") is None:
            raise self._misuse("it needs the extra `sql`. Run: pip install sqlalchemy")
        from governor.operations.builtin.sql.connection import Database

        if not (isinstance(databases, Mapping) and databases and all(isinstance(n, str) for n in databases)):
            raise self._misuse("it takes databases by name, as in sql_query({'shop': 'sqlite:///shop.db'}).")
        if not isinstance(read_only, bool):
            raise self._misuse(f"`read_only` is True or False, not {read_only!r}.")
        self.idempotent, self._max_rows = read_only, self._limit("max_rows", max_rows)
        self._databases: dict[str, Database] = {}
        for name, given in databases.items():
            try:
                self._databases[name] = Database(given, read_only=read_only)
            except ValueError as error:
                raise self._misuse(f"the database {name!r}: {error}") from None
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
                    "additionalProperties": {"type": [*_SCALAR, "array"], "items": {"type": _SCALAR}},
                },
                "database": {"type": "string", "enum": list(databases)},
            },
            "required": ["query"] if len(databases) == 1 else ["query", "database"],
            "additionalProperties": False,
        }

    def run(self, **args: Any) -> list[dict[str, Any]]:
        return self._query(Cutoff(seconds_allowed()), **args)

    async def arun(self, **args: Any) -> list[dict[str, Any]]:
        cutoff = Cutoff(seconds_allowed())
        try:
            return await on_own_thread(lambda: self._query(cutoff, **args))
        finally:
            cutoff.now()  # If the task was cancelled, so is the statement.

    def _query(
        self, cutoff: Cutoff, query: str, params: Mapping[str, Any] | None = None, database: str | None = None
    ) -> list[dict[str, Any]]:
        chosen = self._databases[next(iter(self._databases)) if database is None else database]
        return chosen.rows(query, params or {}, self._max_rows, cutoff)
