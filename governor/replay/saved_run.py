"""A run with its recording, read from a store or from the file that `governor export` writes."""

import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, model_validator

from governor.errors import GovernorError
from governor.records import Record, RunReport
from governor.replay.recording import Recording
from governor.stores.base import Store
from governor.stores.lookup import find_run

FORMAT, VERSION = "governor-recording", 1
MAX_FILE_BYTES = 1 << 30
_EXPORT_HINT = "Write it with `governor export RUN --format recording`."


class SavedRun(Record):
    """All that a replay needs. Its fields are those of the file, and the first three are as in a `Recording`."""

    turns: list[dict[str, Any]]
    calls: dict[str, dict[str, Any]]
    questions: dict[str, str]
    report: RunReport

    @model_validator(mode="after")
    def _check_is_whole(self) -> Self:
        steps = {step.id for step in self.report.steps}
        if not self.turns or any("async" not in turn for turn in self.turns):
            raise ValueError("`turns` lacks the run's input")
        for step, entry in self.calls.items():
            if not (isinstance(entry.get("cue"), str) and isinstance(entry.get("parts", {}), dict)):
                raise ValueError(f"`calls` lacks the request of {step}")
        if missing := self.calls.keys() - steps:
            raise ValueError(f"`report` lacks the step {min(missing)}")
        return self

    @classmethod
    def from_store(cls, store: Store, report: RunReport) -> Self:
        recording = Recording.read(store, report.id)
        if not recording.turns:
            raise GovernorError(
                f"Run {report.id} has no recording to replay. Put `telemetry: {{capture: full}}` in the "
                "protocol, and run the application again."
            )
        return cls.model_construct(
            turns=[turn for _, turn in sorted(recording.turns.items())],
            calls={step.id: recording.calls[step.id] for step in report.steps if step.id in recording.calls},
            questions=recording.questions.value or {},
            report=report,
        )

    @classmethod
    def from_file(cls, path: Path) -> Self:
        data = _read_json(path)
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise GovernorError(f"{path} is not a recording. {_EXPORT_HINT}")
        if (version := data.get("version")) != VERSION:
            raise GovernorError(
                f"{path} has the format version {version!r:.20}, and this Governor reads {VERSION}. Upgrade Governor."
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            problem = ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
            raise GovernorError(f"{path} is damaged ({problem}). {_EXPORT_HINT}") from None

    def to_json(self, comment: str) -> str:
        """The file's text, indented so that it reads well under version control."""
        head = {"comment": comment, "format": FORMAT, "version": VERSION}
        return (
            json.dumps({**head, **dict(self), "report": self.report.model_dump(mode="json")}, indent=1) + "\n"
        )


def find_saved_run(
    name: str | os.PathLike[str], open_store: Callable[[], AbstractContextManager[Store]]
) -> SavedRun:
    """`name` is a file's path, or whatever `find_run` takes. The store is not opened for a recording's file."""
    if isinstance(name, os.PathLike):
        return SavedRun.from_file(Path(name))
    file_error = None
    if isinstance(name, str) and (name.endswith(".json") or os.path.isfile(name)):  # noqa: PTH113
        try:
            return SavedRun.from_file(Path(name))
        except GovernorError as error:
            file_error = error  # A run may be named after the file that it worked on.
    report = None
    try:
        with open_store() as store:
            report, _ = find_run(store, name)
            return SavedRun.from_store(store, report)
    except GovernorError:
        if file_error is None or report is not None:
            raise
    raise file_error


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise GovernorError(f"{path} is past the limit of 1 GB for a recording.")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise GovernorError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise GovernorError(f"{path} is not a recording: it is not JSON ({error}). {_EXPORT_HINT}") from None
