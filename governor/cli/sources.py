"""The options that select past runs for `audit` and `suggest`, and their progress display."""

import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from governor.cli.options import open_existing_store
from governor.cli.output import console
from governor.errors import GovernorError
from governor.tuning.history.formats import FORMAT_NAMES
from governor.tuning.history.model import PastRun
from governor.tuning.history.sources import LabelFilter, from_files, from_store
from governor.util.formatting import pluralize

_FILES_HELP = f"JSON or JSON Lines of {FORMAT_NAMES} messages. By default the store."
_WHERE_HELP = "Only runs with this label, or records with this field. Also !=, <, <=, >, >=. May be repeated."

PROGRESS_DELAY_SECONDS = 1.0
PROGRESS_INTERVAL_SECONDS = 5.0
"""Between progress lines, when standard error is not a terminal."""

FilesArgument = Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help=_FILES_HELP)]
MessagesKeyOption = Annotated[
    str,
    typer.Option("--messages-key", metavar="KEY", help="The field of each record that holds its messages."),
]
PerTurnOption = Annotated[
    bool, typer.Option("--per-turn", help="Treat each user turn as a run, not each conversation.")
]
WhereOption = Annotated[list[str] | None, typer.Option("--where", metavar="KEY=VALUE", help=_WHERE_HELP)]
TaskOption = Annotated[
    str | None, typer.Option("--task", metavar="TASK", help="Read this task's stored runs.")
]
LastOption = Annotated[
    int | None, typer.Option("--last", metavar="N", min=1, help="Only the newest N stored runs.")
]


@dataclass(frozen=True)
class RunSource:
    """The values of those options."""

    files: Sequence[Path] | None = None
    messages_key: str = "messages"
    per_turn: bool = False
    where: Sequence[str] | None = None
    task: str | None = None
    last: int | None = None
    store: str | None = None

    def read(self, activity: str = "Reading") -> Generator[PastRun, None, None]:
        """Yield the runs, showing progress on standard error. Raises `GovernorError` if there are none."""
        where = [LabelFilter(each) for each in self.where or ()]
        if self.files and (self.store is not None or self.last is not None):
            raise GovernorError("--store and --last choose stored runs. Give them, or files, but not both.")
        if self.per_turn and not self.files:
            raise GovernorError(
                "--per-turn splits the conversations in files, and does not apply to stored runs."
            )
        with ExitStack() as stack:
            progress = stack.enter_context(closing(_ProgressDisplay(activity)))
            if self.files:
                runs = from_files(
                    self.files, self.messages_key, per_turn=self.per_turn, where=where, progress=progress
                )
                missing = f"no conversation with a reply in {', '.join(map(str, self.files))}"
            else:
                store = stack.enter_context(open_existing_store(self.store))
                runs = from_store(store, self.task, last=self.last, where=where, progress=progress)
                missing = f"no run{f' of the task {self.task!r}' if self.task else ''} in {store}"
            for run in runs:
                progress.runs += 1
                yield run
        if not progress.runs and self.where:
            raise GovernorError(f"There is {missing} where {' and '.join(self.where)}. Check --where.")
        if not progress.runs:
            hint = "" if self.files else " `governor runs` lists what is there, and --task names a task."
            raise GovernorError(f"There is {missing}.{hint}")


class _ProgressDisplay:
    def __init__(self, activity: str) -> None:
        self._activity, self.runs, self._stderr = activity, 0, console(stderr=True)
        self._bar = Progress(console=self._stderr, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task(activity, total=None)
        delay = PROGRESS_DELAY_SECONDS if self._stderr.is_terminal else PROGRESS_INTERVAL_SECONDS
        self._due = time.monotonic() + delay

    def __call__(self, done: float) -> None:
        if (now := time.monotonic()) < self._due:
            return
        text = f"{self._activity}: {pluralize(self.runs, 'run')}"
        if self._stderr.is_terminal:
            self._bar.update(self._task, description=text, completed=done, total=1 if done else None)
            self._bar.start()
        else:
            self._stderr.print(f"{text}, {done:.0%}" if done else text)
            self._due = now + PROGRESS_INTERVAL_SECONDS

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
