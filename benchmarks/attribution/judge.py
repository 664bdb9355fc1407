"""How well a judge tells failed recorded conversations from good ones, alone and with a comparison.

    GOVERNOR_TEST_DATA=FOLDER python -m benchmarks.attribution.judge --model NAME --base-url URL [--runs 20]

Half of the runs failed, and each has a good run of its task. The data does not say which step was at fault.
"""

import argparse
import random
from collections import Counter

from langchain_openai import ChatOpenAI

from benchmarks.attribution.against import HANDOVER, READS, protocol
from benchmarks.attribution.recorded import (
    Conversation,
    ConversationPlayer,
    data_folder,
    load_conversations,
    load_tools,
)
from governor import Diagnosis, Governor

ANSWERS = ("the first suspect", "another step", "no step", "unusable")


def sample(conversations: list[Conversation], count: int) -> list[tuple[Conversation, Conversation]]:
    """Failed and good conversations in turn, each with another of its task that is good."""
    pairs: dict[bool, list[tuple[Conversation, Conversation]]] = {False: [], True: []}
    for each in random.Random(0).sample(conversations, len(conversations)):
        others = (
            other for other in conversations if other.ok and other.task == each.task and other is not each
        )
        if good := next(others, None):
            pairs[each.ok].append((each, good))
    return [pair for both in zip(*pairs.values(), strict=False) for pair in both][:count]


def answer_in(diagnosis: Diagnosis) -> str:
    if diagnosis.opinion is None:
        return "unusable"
    if (step := diagnosis.opinion.step) is None:
        return "no step"
    return (
        "the first suspect" if diagnosis.suspects and diagnosis.suspects[0].step == step else "another step"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--base-url", required=True, help="an OpenAI-compatible server that needs no key")
    parser.add_argument("--context", type=int, help="the model's context window, in tokens")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--alone", action="store_true", help="give the judge no good run")
    options = parser.parse_args()
    judge = ChatOpenAI(
        model=options.model,
        base_url=options.base_url,
        api_key="none",
        temperature=0,
        max_tokens=100,
        timeout=3600,
        profile={"max_input_tokens": options.context} if options.context else None,
    )
    folder = data_folder()
    player = ConversationPlayer(load_tools(folder))
    counts: dict[str, Counter[str]] = {"failed": Counter(), "good": Counter()}
    with Governor(protocol(*READS, HANDOVER), store="memory://") as gov:
        for conversation, good in sample(load_conversations(folder), options.runs):
            against = None if options.alone else player.play(gov, good).id
            diagnosis = gov.why(player.play(gov, conversation).id, against=against, judge=judge)
            outcome, answer, opinion = (
                "good" if conversation.ok else "failed",
                answer_in(diagnosis),
                diagnosis.opinion,
            )
            counts[outcome][answer] += 1
            said = f"{opinion.step and opinion.step.id}: {opinion.reason}" if opinion else diagnosis.notes[-1]
            print(f"task {conversation.task}, {outcome}, {answer}: {said!r}", flush=True)
    print(f"| The judge named | {' | '.join(ANSWERS)} |\n|---|{'--:|' * len(ANSWERS)}")
    for outcome, found in counts.items():
        print(f"| {found.total()} {outcome} runs | {' | '.join(str(found[each]) for each in ANSWERS)} |")


if __name__ == "__main__":
    main()
