"""Has a real model answer NESTFUL's requests, with the planner or in an ordinary tool-calling loop, and scores it.

Each request is offered its own operations among others, eight in all. Results go to the log as they come, and a
request that is already in the log is not asked again. The data's folder is GOVERNOR_TEST_DATA.
"""

import argparse
import json
import os
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AnyMessage, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_openai import ChatOpenAI
from openai import InternalServerError

from benchmarks.nestful import REFERENCE, ApiDefinition, NestedRequest, load_definitions, split_requests
from governor import Governor, PlanError
from governor.contracts.json_schema import SchemaCheck
from governor.plan_format.paths import format_path, parse_path
from governor.plan_format.reader import read_plan
from governor.plan_format.references import fill_template
from governor.planning.catalog import catalog
from governor.planning.validation import validate_plan
from governor.util.serialization import map_children

OFFERED = 8
MAX_ROUNDS = 6
LINK = re.compile(r"<<(\w+)")
Call = tuple[str, dict[str, Any]]
"""An operation and its arguments, in which a part of a result is written as <<operation.path>>."""


class Replies(BaseCallbackHandler):
    def __init__(self) -> None:
        self.calls, self.texts = 0, list[str]()

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        self.calls += 1

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        self.texts.append(response.generations[0][0].text)


def offered_for(request: NestedRequest, definitions: list[ApiDefinition]) -> list[ApiDefinition]:
    rng = random.Random(request.text)
    others = list({each.name: each for each in definitions if each.name not in request.definitions}.values())
    offered = [*request.definitions.values(), *rng.sample(others, OFFERED - len(request.definitions))]
    return rng.sample(offered, len(offered))


def with_planner(model: ChatOpenAI, request: str, offered: list[ApiDefinition]) -> list[Call] | str:
    """The calls of a valid plan, or why there is none."""
    operations = [each.as_operation() for each in offered]
    try:
        with Governor(store="memory://") as gov:
            dot = gov.planner(model, operations).plan(request)
    except PlanError as error:
        return str(error)
    steps = validate_plan(read_plan(dot), catalog(operations).signatures).steps
    producers = {step.output: step.operation for step in steps}

    def link(reference: Any) -> str:
        return f"<<{producers[reference.name]}{reference.dotted.removeprefix(reference.name)}>>"

    return [(step.operation, fill_template(step.template, link)) for step in steps]


def with_tool_loop(model: ChatOpenAI, request: str, offered: list[ApiDefinition]) -> list[Call] | str:
    """The valid calls that the model made. Each field of a result has a value of its own, which shows a link."""
    by_name, links = {each.name: each for each in offered}, dict[str, str]()
    tools = [{"name": e.name, "description": e.description, "parameters": e.input_schema} for e in offered]
    messages: list[AnyMessage] = [HumanMessage(request)]
    calls: list[Call] = []
    refused: dict[str, str] = {}

    def result_of(definition: ApiDefinition) -> dict[str, Any]:
        result = {}
        for key, field in definition.output_schema["properties"].items():
            number = 73_001 + len(links)
            text = str(number) if field["type"] in ("number", "integer") else f"{key} {number}"
            links[text] = f"<<{definition.name}.{key}>>"
            by_type = {"number": number, "integer": number, "array": [text], "object": {"id": text}}
            result[key] = True if field["type"] == "boolean" else by_type.get(field["type"], text)
        return result

    def linked(value: Any) -> Any:
        if isinstance(value, dict | list):
            return map_children(value, linked)
        text = str(value)
        for known, link in links.items():
            text = text.replace(known, link)
        return value if text == str(value) else text

    for _ in range(MAX_ROUNDS):
        try:
            messages.append(reply := model.bind_tools(tools).invoke(messages))
        except InternalServerError as error:  # how llama.cpp reports a call that it cannot parse
            return str(error)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            name, args = call["name"], call["args"]
            problems = SchemaCheck(by_name[name].input_schema).violations(args) if name in by_name else None
            if problem := "There is no such tool." if problems is None else " ".join(e[1] for e in problems):
                answer = refused[name] = f"Error: {problem}"
            else:
                refused.pop(name, None)
                calls.append((name, linked(args)))
                answer = json.dumps(result_of(by_name[name]))
            messages.append(ToolMessage(answer, tool_call_id=call["id"]))
    return f"Refused and not corrected: {refused}" if refused else calls or "No tool was called."


def reference_calls(request: NestedRequest) -> list[Call]:
    producers = {call.label: call.name for call in request.calls}

    def linked(value: Any) -> Any:
        if not isinstance(value, str):
            return map_children(value, linked)
        return REFERENCE.sub(
            lambda found: f"<<{producers[found[1]]}{format_path(parse_path(found[2]))}>>", value
        )

    return [(call.name, linked(call.arguments)) for call in request.calls]


def score(calls: list[Call] | str, expected: list[Call]) -> dict[str, bool]:
    def structure(calls: list[Call]) -> Counter[Any]:
        return Counter((name, frozenset(LINK.findall(json.dumps(args)))) for name, args in calls)

    def plain(value: Any) -> Any:
        if isinstance(value, dict | list):
            return map_children(value, plain)
        return value.casefold() if isinstance(value, str) else float(value or 0)

    def whole(calls: list[Call]) -> Counter[str]:
        return Counter(json.dumps([name, plain(args)], sort_keys=True) for name, args in calls)

    made = [] if isinstance(calls, str) else calls
    return {
        "valid": bool(made),
        "right operations": Counter(name for name, _ in made) == Counter(name for name, _ in expected),
        "and links": structure(made) == structure(expected),
        "and arguments": whole(made) == whole(expected),
    }


def ask(
    options: argparse.Namespace, request: NestedRequest, definitions: list[ApiDefinition]
) -> dict[str, Any]:
    model = ChatOpenAI(
        base_url=options.base_url,
        model=options.model,
        api_key=options.api_key,
        temperature=0,
        max_completion_tokens=options.max_tokens,
        max_retries=0,
        timeout=3600,
        callbacks=[replies := Replies()],
    )
    answer = with_planner if options.way == "planner" else with_tool_loop
    calls = answer(model, request.text, offered_for(request, definitions))
    return {"request": request.text, "calls": calls, "asked": replies.calls, "replies": replies.texts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_url", help="an OpenAI-compatible endpoint, such as http://127.0.0.1:8080/v1")
    parser.add_argument("--way", choices=["planner", "loop"], default="planner")
    parser.add_argument("--part", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--requests", type=int, default=30)
    parser.add_argument("--model", default="local")
    parser.add_argument("--api-key", default="none")
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--jobs", type=int, default=1, help="how many requests to send at once")
    parser.add_argument("--log", type=Path, help="by default, WAY.jsonl")
    options = parser.parse_args()
    folder, log = Path(os.environ["GOVERNOR_TEST_DATA"]), options.log or Path(f"{options.way}.jsonl")
    log.touch()
    entries = {each["request"]: each for each in map(json.loads, log.read_bytes().splitlines())}
    requests = split_requests(folder)[options.part][: options.requests]
    definitions = load_definitions(folder)
    unasked = [each for each in requests if each.text not in entries]
    with ThreadPoolExecutor(options.jobs) as pool:
        for done in as_completed(pool.submit(ask, options, each, definitions) for each in unasked):
            entries[done.result()["request"]] = done.result()
            with log.open("a", encoding="utf-8") as file:
                print(json.dumps(done.result()), file=file)
    totals = Counter[str]()
    for request in requests:
        entry = entries[request.text]
        totals.update({**score(entry["calls"], reference_calls(request)), "model calls": entry["asked"]})
    print(f"Of {len(requests)} requests:", ", ".join(f"{name}: {count:d}" for name, count in totals.items()))


if __name__ == "__main__":
    main()
