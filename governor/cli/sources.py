"""What `audit` and `suggest` share: the options that choose past runs, and the display of progress."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress as Bar

from governor.cli.options import opened
from governor.cli.output import console
from governor.errors import GovernorError
from governor.tuning.history.model import PastRun
from governor.tuning.history.sources import Where, from_files, from_store
from governor.util.formatting import count

QUIET_SECONDS = 1.0
"""Work that is shorter shows no progress."""
LINE_SECONDS = 5.0
"""Between two lines of progress, where there is no terminal to draw on."""

FilesArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[FILE]...", help="JSON or JSON Lines of OpenAI or LangChain messages. By default the store."
    ),
]
MessagesKeyOption = Annotated[
    str,
    typer.Option("--messages-key", metavar="KEY", help="The field of each record that holds its messages."),
]
PerTurnOption = Annotated[
    bool,
    typer.Option("--per-turn", help="Take each turn of the user's as a run, not each whole conversation."),
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option(
        "--where",
        metavar="KEY=VALUE",
        help="Only runs with this label, or records with this field. Also !=, <, <=, >, >=. May be repeated.",
    ),
]
TaskOption = Annotated[str | None, typer.Option("--task", metavar="TASK", help="Whose stored runs to read.")]
LastOption = Annotated[
    int | None, typer.Option("--last", metavar="N", min=1, help="Only the newest N stored runs.")
]


@dataclass(frozen=True, kw_only=True)
class Sources:
    files: Sequence[Path] | None = None
    messages_key: str = "messages"
    per_turn: bool = False
    where: Sequence[str] | None = None
    store: str | None = None
    task: str | None = None
    last: int | None = None

    @contextmanager
    def read(self, doing: str = "Reading") -> Iterator[Iterator[PastRun]]:
        """The runs, with progress on standard error. It is an error if there are none."""
        where = [Where.parse(each) for each in self.where or ()]
        if self.files and (self.store is not None or self.last is not None):
            raise GovernorError("--store and --last choose stored runs. Give them, or files, but not both.")
        if self.per_turn and not self.files:
            raise GovernorError(
                "--per-turn splits the conversations in files. Stored runs are read as they ran."
            )
        with ExitStack() as stack:
            progress = stack.enter_context(closing(_Progress(doing)))
            if self.files:
                runs = from_files(
                    self.files, self.messages_key, per_turn=self.per_turn, where=where, progress=progress
                )
                nothing = f"no conversation with a reply in {', '.join(map(str, self.files))}"
            else:
                store = stack.enter_context(opened(self.store))
                runs = from_store(store, self.task, last=self.last, where=where, progress=progress)
                nothing = f"no run{f' of the task {self.task!r}' if self.task else ''} in {store}"
            yield progress.counted(self._some(runs, nothing))

    def _some(self, runs: Iterator[PastRun], nothing: str) -> Iterator[PastRun]:
        if (first := next(runs, None)) is None:
            if self.where:
                raise GovernorError(f"There is {nothing} where {' and '.join(self.where)}. Check --where.")
            mend = "" if self.files else " `governor runs` lists what is there, and --task names a task."
            raise GovernorError(f"There is {nothing}.{mend}")
        yield first
        yield from runs


class _Progress:
    def __init__(self, doing: str) -> None:
        self._doing, self._runs, self._errors = doing, 0, console(stderr=True)
        self._bar = Bar(console=self._errors, transient=True, redirect_stdout=False)
        self._line = self._bar.add_task(doing, total=None)
        self._due = time.monotonic() + (QUIET_SECONDS if self._errors.is_terminal else LINE_SECONDS)

    def counted(self, runs: Iterator[PastRun]) -> Iterator[PastRun]:
        for run in runs:
            self._runs += 1
            yield run

    def __call__(self, done: float) -> None:
        if (now := time.monotonic()) < self._due:
            return
        words = f"{self._doing}: {count(self._runs, 'run')}"
        if self._errors.is_terminal:
            self._bar.update(self._line, description=words, completed=done, total=1 if done else None)
            self._bar.start()
        else:
            self._errors.print(f"{words}, {done:.0%}" if done else words)
            self._due = now + LINE_SECONDS

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
