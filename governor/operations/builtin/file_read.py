"""`file_read`: the text of a file under one folder."""

import io
import json
import os
import stat
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from governor.operations.builtin.common import Builtin, Refused, Settings, Unusable
from governor.util.messages import quoted


class file_read(Builtin):
    """An operation that takes a `path` under `root`, and gives the file's text.

    Without `encoding`, a file is UTF-8, UTF-16 or UTF-32. A link that leads out of `root` is refused.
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
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(settings)
        # An empty setting would mean the working folder, by accident.
        if not (isinstance(root, str | os.PathLike) and root and Path(root).expanduser().is_dir()):
            raise self._misuse(f"its root must be a folder that exists, not {quoted(str(root))}.")
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except (LookupError, TypeError):
            raise self._misuse(f"{encoding!r} is not an encoding. Write one such as `cp1252`.") from None
        self._encoding = encoding
        self._root = Path(root).expanduser().absolute()
        self._max_bytes = self._limit("max_bytes", max_bytes)

    def run(self, path: str) -> str:
        try:
            data = self._read(path)
        except OSError as error:  # Its own message would say where the root is.
            raise type(error)(f"Cannot read {quoted(path)}: {error.strerror}") from None
        encoding = self._encoding or json.detect_encoding(data)
        try:
            text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
        except UnicodeError:
            mend = "Save it as UTF-8, or give file_read its `encoding`"
            raise Unusable(f"{quoted(path)} is not {encoding.upper()} text. {mend}") from None
        if "\0" in text:
            raise Unusable(f"{quoted(path)} is not text: it holds NUL bytes")
        return text.removeprefix("\ufeff")

    def _read(self, path: str) -> bytes:
        root = Path(os.path.realpath(self._root))
        try:
            real = Path(os.path.realpath(root / path))
        except ValueError:
            raise Refused(f"{quoted(path)} is not a path") from None
        if not real.is_relative_to(root):
            raise Refused(f"{quoted(path)} is outside the folder that may be read. Give a path inside it")
        mode = real.stat().st_mode
        if not stat.S_ISREG(mode):
            what = "a folder" if stat.S_ISDIR(mode) else "a pipe, a socket or a device"
            raise Refused(f"{quoted(path)} is {what}. Give the path of a file")
        with open(real, "rb", opener=lambda _, flags: _open_under(root, real, flags)) as file:
            if os.fstat(file.fileno()).st_size <= self._max_bytes:
                data = file.read(self._max_bytes + 1)
                if len(data) <= self._max_bytes:  # It may have grown.
                    return data
        raise Unusable(f"{quoted(path)} is larger than max_bytes, {self._max_bytes:,}")


def _open_under(root: Path, real: Path, flags: int) -> int:
    """Follows no link, so that one put in the path since it was checked leads nowhere."""
    if os.open not in os.supports_dir_fd:  # Windows
        return os.open(real, flags)
    *folders, name = real.relative_to(root).parts
    with ExitStack() as opened:
        parent = None
        for folder in (str(root), *folders):
            parent = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            opened.callback(os.close, parent)
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
