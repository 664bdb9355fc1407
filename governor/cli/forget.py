"""`governor forget`"""

from typing import Annotated

import typer

from governor.cli.options import JsonOption, StoreOption, open_existing_store, parse_label_options
from governor.cli.output import print_json, print_line, print_table
from governor.erasure import Erasure
from governor.util.formatting import pluralize


def forget(
    label: Annotated[
        list[str], typer.Option(metavar="NAME=VALUE", help="The customer's label. Repeat to require several.")
    ],
    yes: Annotated[bool, typer.Option("--yes", help="Erase it. Without this, nothing is removed.")] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Erase one customer's runs and content. Balances and spending are kept."""
    labels = parse_label_options(label)
    with open_existing_store(store) as source:
        erasure = Erasure(source, labels)
        if yes:
            erasure.apply()
    counts = erasure.counts()
    if as_json:
        print_json({"labels": labels, "erased": yes, "counts": counts, "running": erasure.running})
        return
    whose = " and ".join(label)
    if not any(counts.values()):
        print_line(f"Nothing in {source} has {whose}.")
        return
    print_line(f"{'Removed' if yes else 'Would remove'} what has {whose} from {source}:")
    print_table(
        ("", ""), [(f"  {kind.replace('_', ' ')}", f"{count:,}") for kind, count in counts.items() if count]
    )
    print_line(
        (
            "Balances and spending are kept for accounting. Your checkpointer has its own copy of each thread.",
            "dim",
        )
    )
    if erasure.running:
        print_line(
            (
                f"{pluralize(erasure.running, 'run')} had not ended, and may be stored again. "
                "Use `governor stop` with the same labels, and then repeat this command.",
                "yellow",
            )
        )
    if not yes:
        print_line("Nothing was removed. Add --yes to erase it, which cannot be undone.")
