"""`governor init`"""

import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from governor.cli.output import print_line
from governor.errors import GovernorError

DEFAULT_FILE = Path("protocol.yaml")


def init(file: Annotated[Path, typer.Argument(help="Where to write it.")] = DEFAULT_FILE) -> None:
    """Write a starter protocol. An existing file is never replaced."""
    starter = resources.files("governor.protocol").joinpath("starter.yaml").read_bytes()
    try:
        file = file / DEFAULT_FILE if file.is_dir() else file
        with file.open("xb") as new:
            new.write(starter)
    except FileExistsError:
        raise GovernorError(
            f"{file} exists already, and was not changed. Name another file: governor init other.yaml"
        ) from None
    except OSError as error:
        raise GovernorError(
            f"Cannot write {file}: {error.strerror}. Name a file in a folder that you can write to."
        ) from None
    print_line("Wrote ", (str(file), "bold"), ". Next, wrap your agent:")
    print_line()
    print_line("from governor import Governor", indent=4)
    print_line(f"agent = Governor({str(file)!r}).wrap(agent)", indent=4)
    print_line()
    print_line("After an edit:  ", (f"governor check {shlex.quote(str(file))}", "cyan"))
    print_line("After a run:    ", ("governor show last", "cyan"))
