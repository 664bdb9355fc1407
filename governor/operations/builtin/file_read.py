"""`file_read`: the text of a file under one folder."""

import io
import json
import os
import stat
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from governor.operations.builtin.common import (
    BuiltinOperation,
    CallNotAllowed,
    OperationSettings,
    UnusableResult,
)
from governor.util.error_text import quoted


class file_read(BuiltinOperation):
    """An operation that reads a text file. A call takes `path`, relative to `root`, and its data is the text.

    Args:
        root: The folder that may be read. A symbolic link is followed only if it ends inside it.
        max_bytes: The size of the largest file that is read.
        encoding: By default UTF-8, UTF-16 or UTF-32 is detected.
        settings: Attributes of `AtomicOperation`, such as `name` and `timeout_seconds`.

    Invalid settings raise `ProtocolError`. A call fails with TOOL_CALL_INVALID for a path that is outside `root`
    or not a regular file, OUTPUT_INVALID for a file that is too large or not text, and EXECUTION_ERROR for
    one that is missing or unreadable.
    """

    name = "file_read"
    description = "Read a text file."
    input_schema: Any = {  # noqa: RUF012
        "type": "object",
        "properties": {"path": {"type": "string", "description": "A relative path, such as notes/plan.txt"}},
        "required": ["path"],
        "additionalProperties": False,
    }
    output_schema: Any = str

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        max_bytes: int = 1_000_000,
        encoding: str | None = None,
        **settings: Unpack[OperationSettings],
    ) -> None:
        super().__init__(settings)
        # An empty root would silently mean the working directory.
        if not (isinstance(root, str | os.PathLike) and root and Path(root).expanduser().is_dir()):
            raise self._config_error(f"its root must be a folder that exists, not {quoted(str(root))}.")
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except (LookupError, TypeError):
            raise self._config_error(
                f"{encoding!r} is not an encoding. Write one such as `cp1252`."
            ) from None
        self._encoding = encoding
        self._root = Path(root).expanduser().absolute()
        self._max_bytes = self._validate_limit("max_bytes", max_bytes)

    def run(self, path: str) -> str:
        try:
            data = self._read(path)
        except OSError as error:  # Its own message would reveal the root's location.
            raise type(error)(f"Cannot read {quoted(path)}: {error.strerror}") from None
        encoding = self._encoding or json.detect_encoding(data)
        try:
            text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
        except UnicodeError:
            hint = "Save it as UTF-8, or give file_read its `encoding`"
            raise UnusableResult(f"{quoted(path)} is not {encoding.upper()} text. {hint}") from None
        if "\0" in text:
            raise UnusableResult(f"{quoted(path)} is not text: it holds NUL bytes")
        return text.removeprefix("\ufeff")

    def _read(self, path: str) -> bytes:
        root = Path(os.path.realpath(self._root))
        try:
            resolved = Path(os.path.realpath(root / path))
        except ValueError:
            raise CallNotAllowed(f"{quoted(path)} is not a path") from None
        if not resolved.is_relative_to(root):
            raise CallNotAllowed(
                f"{quoted(path)} is outside the folder that may be read. Give a path inside it"
            )
        mode = resolved.stat().st_mode
        if not stat.S_ISREG(mode):
            file_type = "a folder" if stat.S_ISDIR(mode) else "a pipe, a socket or a device"
            raise CallNotAllowed(f"{quoted(path)} is {file_type}. Give the path of a file")
        with open(resolved, "rb", opener=lambda _, flags: _open_under(root, resolved, flags)) as file:
            if os.fstat(file.fileno()).st_size <= self._max_bytes:
                data = file.read(self._max_bytes + 1)
                if len(data) <= self._max_bytes:  # It may have grown.
                    return data
        raise UnusableResult(f"{quoted(path)} is larger than max_bytes, {self._max_bytes:,}")


def _open_under(root: Path, resolved: Path, flags: int) -> int:
    """Open a file without following links, in case one was put in the path after it was checked."""
    if os.open not in os.supports_dir_fd:  # Windows
        return os.open(resolved, flags)
    *folders, name = resolved.relative_to(root).parts
    with ExitStack() as open_folders:
        parent = None
        for folder in (str(root), *folders):
            parent = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            open_folders.callback(os.close, parent)
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
