"""How much of a token budget a real model gets to use before it is stopped.

    python -m benchmarks.token_budget --base-url http://127.0.0.1:8080/v1 --model NAME

Each workload goes on until the budget stops it. The tokens are those that the server reports to its client.
"""

import argparse
import itertools
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress

from langchain.agents import create_agent
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_openai import ChatOpenAI
from openai import OpenAI

from governor import Governor, RunStopped

MIN_SHARE = 0.8
COUNTRIES = ("Peru", "Norway", "Egypt", "Vietnam", "Portugal", "Kenya", "Canada", "Japan")


def questions() -> Iterator[str]:
    return (f"What is the capital of {each}? Answer in one word." for each in itertools.cycle(COUNTRIES))


def separate_questions(url: str, model: str, used: list[int]) -> None:
    client = OpenAI(base_url=url, api_key="none")
    for question in questions():
        reply = client.chat.completions.create(model=model, messages=[{"role": "user", "content": question}])
        used.append(reply.usage.total_tokens)


def conversation(url: str, model: str, used: list[int]) -> None:
    chat, history = ChatOpenAI(model=model, base_url=url, api_key="none"), []
    for question in questions():
        history.append(("user", question))
        history.append(reply := chat.invoke(history))
        used.append(reply.usage_metadata["total_tokens"])


def agent_with_a_tool(url: str, model: str, used: list[int]) -> None:
    def capital_of(country: str) -> dict[str, str]:
        """Look up a country's capital."""
        return {"country": country, "capital": "unknown"}

    agent = create_agent(ChatOpenAI(model=model, base_url=url, api_key="none"), [capital_of])
    with get_usage_metadata_callback() as counted:
        try:
            for question in questions():
                agent.invoke({"messages": [("user", question)]})
        finally:
            used.extend(each["total_tokens"] for each in counted.usage_metadata.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--budgets", type=int, nargs="+", default=[2400])
    options, met = parser.parse_args(), True
    logging.disable()
    for workload, budget in itertools.product(
        (separate_questions, conversation, agent_with_a_tool), options.budgets
    ):
        used: list[int] = []
        with Governor({"budget": {"max_tokens": budget}}, store="memory://") as gov:
            with suppress(RunStopped), gov.run() as run:
                workload(options.base_url, options.model, used)
            recorded = run.report.spent.tokens
        print(
            f"{workload.__name__:20} {sum(used):,} of {budget:,} ({sum(used) / budget:.0%}), recorded {recorded:,}"
        )
        met &= MIN_SHARE * budget <= sum(used) == recorded <= budget
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
