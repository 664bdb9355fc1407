"""How often `why` is right on the recorded tau-bench airline conversations.

    GOVERNOR_TEST_DATA=FOLDER python -m benchmarks.attribution.conversations [--part development] [--direct] [--show]

History always comes from the development part, and never from the customer under test. Tune on that part only.
"""

import argparse
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from benchmarks.attribution.corruptions import CORRUPTIONS, corrupt
from benchmarks.attribution.recorded import (
    Conversation,
    ConversationPlayer,
    data_folder,
    load_conversations,
    load_tools,
    split,
)
from governor import Governor
from governor.attribution.diagnosis import diagnose

GOOD, FAILED = "good", "failed"


class Outcome(NamedTuple):
    kind: str
    """A corruption, or `GOOD` or `FAILED` for an untouched run."""
    hit: bool
    """The first suspect is the corrupted call or, in an untouched run, there is a suspect."""
    detail: str


def evaluate(
    player: ConversationPlayer, history: Sequence[Conversation], tests: Sequence[Conversation], repeats: int
) -> Iterator[Outcome]:
    """Play each test once as it is, and `repeats` times with one result corrupted. None is learnt from."""
    rng = random.Random(0)
    with Governor(store="memory://") as gov:

        def first_suspect(conversation: Conversation) -> tuple[list[str], str | None, str]:
            report = player.play(gov, conversation)
            gov.feedback(report.id, ok=False)  # This keeps it out of the baselines.
            first = next(iter(diagnose(report).suspects), None)
            calls = [step.id for step in report.steps if step.kind == "tool"]
            return calls, first and first.step.id, f"{first.step.id}: {first.evidence}" if first else "none"

        past = [(each.customer, player.play(gov, each)) for each in history]
        for customer, own in groupby(
            sorted(tests, key=lambda each: each.customer), lambda each: each.customer
        ):
            held_out = [report.id for owner, report in past if owner == customer]
            for run_id in held_out:
                gov.feedback(run_id, ok=False)
            others = [call for each in tests if each.customer != customer for call in each.calls]
            for conversation in own:
                _, blamed, said = first_suspect(conversation)
                yield Outcome(
                    GOOD if conversation.ok else FAILED, bool(blamed), f"task {conversation.task}, {said}"
                )
                for bad in filter(None, (corrupt(conversation, others, rng) for _ in range(repeats))):
                    calls, blamed, said = first_suspect(bad.conversation)
                    detail = f"task {conversation.task}, in {calls[bad.index]}, {said}"
                    yield Outcome(bad.kind, blamed == calls[bad.index], detail)
            for run_id in held_out:
                gov.feedback(run_id, ok=True)


def in_order(player: ConversationPlayer, conversations: Sequence[Conversation]) -> Iterator[Outcome]:
    """Play each conversation once, with no history at first and no feedback, as in a new deployment."""
    with Governor(store="memory://") as gov:
        for each in conversations:
            yield Outcome(GOOD if each.ok else FAILED, bool(diagnose(player.play(gov, each)).suspects), "")


def share(outcomes: Iterable[Outcome], kinds: Iterable[str]) -> str:
    hits = [each.hit for each in outcomes if each.kind in kinds]
    return f"{sum(hits)} of {len(hits)} ({sum(hits) / len(hits):.0%})" if hits else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["development", "blind"], default="blind")
    parser.add_argument("--repeats", type=int, default=3, help="corrupted runs for each conversation")
    parser.add_argument(
        "--direct", action="store_true", help="call the tools without the agent, which is quick"
    )
    parser.add_argument(
        "--show", action="store_true", help="print each miss, and each untouched run's suspect"
    )
    options = parser.parse_args()
    parts = split(conversations := load_conversations(folder := data_folder()))
    player = ConversationPlayer(load_tools(folder), direct=options.direct)
    good = [each for each in parts["development"] if each.ok]
    histories = {
        f"{len(good)} good runs": good,
        f"all {len(parts['development'])} runs": parts["development"],
    }
    columns = [
        list(evaluate(player, each, parts[options.part], options.repeats)) for each in histories.values()
    ]
    for title, outcomes in zip(histories, columns, strict=True) if options.show else ():
        for each in sorted(outcomes):
            if each.hit == (each.kind in (GOOD, FAILED)):
                print(f"{title}: {each.kind}: {each.detail}")
    rows = {
        "**First suspect is the corrupted call**": CORRUPTIONS,
        **{kind: [kind] for kind in CORRUPTIONS},
        "**Untouched good runs with a suspect**": [GOOD],
        "**Untouched failed runs with a suspect**": [FAILED],
    }
    print(f"| History | {' | '.join(histories)} |\n|---|--:|--:|")
    for title, kinds in rows.items():
        print(f"| {title} | {' | '.join(share(outcomes, kinds) for outcomes in columns)} |")
    if options.part == "blind":
        done = list(in_order(player, conversations))
        print(
            f"\nAll in order: {share(done, [FAILED])} failed and {share(done, [GOOD])} good runs have a suspect."
        )


if __name__ == "__main__":
    main()
