"""How often `why` finds a suspect in a recorded conversation, against a good one of the same task.

    GOVERNOR_TEST_DATA=FOLDER python -m benchmarks.attribution.against [--part blind] [--show]

Each conversation is compared with every other successful one of its task, under the default privacy settings.
"""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.attribution.recorded import (
    Conversation,
    ConversationPlayer,
    data_folder,
    load_conversations,
    load_tools,
    split,
)
from governor import Diagnosis, Governor

READS = ("get_*", "search_*", "list_*", "calculate", "think")
HANDOVER = "transfer_to_human_agents"


def protocol(*reads: str) -> dict[str, Any]:
    return {"task": "airline", "tools": {name: {"read_only": True} for name in reads}}


PROTOCOLS = {
    "all that leave the database unchanged": protocol(*READS, HANDOVER),
    "those, but not the transfer to a person": protocol(*READS),
    "none": protocol(),
}


def compare_all(
    gov: Governor, player: ConversationPlayer, conversations: Sequence[Conversation]
) -> Iterator[tuple[Conversation, Diagnosis]]:
    solved = {each.task for each in conversations if each.ok}
    runs = [(each, player.play(gov, each).id) for each in conversations if each.task in solved]
    for conversation, run in runs:
        for other, good in runs:
            if other.ok and other.task == conversation.task and good != run:
                yield conversation, gov.why(run, against=good)


def share(results: Sequence[tuple[Conversation, Diagnosis]], *, ok: bool) -> str:
    found = [bool(diagnosis.suspects) for each, diagnosis in results if each.ok == ok]
    return f"{sum(found)} of {len(found)} ({sum(found) / len(found):.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=("development", "blind"), default="development")
    parser.add_argument("--show", action="store_true", help="print each first suspect")
    options = parser.parse_args()
    folder = data_folder()
    conversations = split(load_conversations(folder))[options.part]
    print("| Tools marked `read_only` | Failed, with a suspect | Good, with a suspect |\n|---|--:|--:|")
    for name, marks in PROTOCOLS.items():
        with Governor(marks, store="memory://") as gov:
            results = list(compare_all(gov, ConversationPlayer(load_tools(folder)), conversations))
        print(f"| {name} | {share(results, ok=False)} | {share(results, ok=True)} |")
        for each, diagnosis in results if options.show else ():
            first = [f"{one.step.id}: {'; '.join(one.evidence)}" for one in diagnosis.suspects[:1]]
            print(f"task {each.task}", "good" if each.ok else "failed", *first)


if __name__ == "__main__":
    main()
