"""Atomic operations: steps with a contract on their input, their output and how they are run."""

from governor.operations.base import AtomicOperation
from governor.operations.builtin.common import OperationSettings
from governor.operations.builtin.file_read import file_read
from governor.operations.builtin.http.get import http_get
from governor.operations.builtin.sql.query import sql_query

__all__ = ["AtomicOperation", "OperationSettings", "file_read", "http_get", "sql_query"]
