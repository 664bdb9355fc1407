"""Learns a protocol from some airline conversations, and audits others with it: as they are, and with a fault.

GOVERNOR_TEST_DATA names the folder that holds `tau-bench/gpt-4o-airline.json`.
"""

import argparse
import copy
import json
import os
import random
from collections import Counter
from functools import partial
from pathlib import Path

from governor.protocol import parse
from governor.tuning.audit.auditor import audit
from governor.tuning.history.conversations import conversation_to_runs
from governor.tuning.suggest.suggester import suggest


def exchange(*calls):
    """One reply that makes the calls, each a (name, arguments, result), and their answers."""
    asked = [{"id": f"c{n}", "function": {"name": c[0], "arguments": c[1]}} for n, c in enumerate(calls)]
    answers = [{"role": "tool", "tool_call_id": f"c{n}", "content": c[2]} for n, c in enumerate(calls)]
    return [{"role": "assistant", "content": None, "tool_calls": asked}, *answers]


def calls_in(messages):
    """Each call, with the place of its answer. These conversations make one call at a time."""
    asked = [(at, m["tool_calls"][0]["function"]) for at, m in enumerate(messages) if m.get("tool_calls")]
    return [(at + 1, (call["name"], call["arguments"], messages[at + 1]["content"])) for at, call in asked]


def vary_arguments(call, number):
    args = json.loads(call[1])
    return call[0], json.dumps({**args, next(iter(args), "page"): f"X{number}"}), call[2]


def insert_calls(make, messages, rng):
    """After a random call come the exchanges that `make` returns for it and for all the calls."""
    if not (calls := calls_in(messages)):
        return None
    at, call = rng.choice(calls)
    more = make(call, [each for _, each in calls])
    return [*messages[: at + 1], *(message for each in more for message in each), *messages[at + 1 :]]


def corrupt_result(change, messages, rng):
    """A random result that is a JSON object or array, and that `change` applies to, is changed."""
    options = []
    for at, (_, _, text) in calls_in(messages):
        if text.startswith(("{", "[")) and (new := change(json.loads(text), rng)) is not None:
            options.append((at, new))
    if not options:
        return None
    at, new = rng.choice(options)
    return [*messages[:at], {**messages[at], "content": new}, *messages[at + 1 :]]


def with_field(edit):
    """Edits a random field of the result, or of its first row."""

    def change(data, rng):
        record = data = copy.deepcopy(data)
        while isinstance(record, list) and record:
            record = record[0]
        if not isinstance(record, dict) or not record:
            return None
        edit(record, rng.choice(sorted(record)))
        return json.dumps(data)

    return change


def retype(record, key):
    record[key] = 7 if isinstance(record[key], str) else "n/a"


def rename(record, key):
    record[f"{key}_v2"] = record.pop(key)


LOOPS = {
    "the same call 4 more times": lambda call, _: [exchange(call)] * 4,
    "the same call 10 more times": lambda call, _: [exchange(call)] * 10,
    "two calls in turn, 5 times": lambda call, calls: (
        [exchange(call), exchange(vary_arguments(calls[0], 0))] * 5
    ),
    "a failing call 6 times": lambda call, _: (
        [exchange((*vary_arguments(call, 0)[:2], "Error: not found"))] * 6
    ),
}
RUNAWAYS = {
    "one tool, 15 more calls": lambda call, _: [exchange(vary_arguments(call, n)) for n in range(15)],
    "one tool, 40 more calls": lambda call, _: [exchange(vary_arguments(call, n)) for n in range(40)],
    "30 calls in one reply": lambda call, _: [exchange(*(vary_arguments(call, n) for n in range(30)))],
    "all tools, 50 more calls": lambda _, calls: [
        exchange(vary_arguments(calls[n % len(calls)], n)) for n in range(50)
    ],
    "60 more replies": lambda *_: [[{"role": "assistant", "content": f"Step {n}."}] for n in range(60)],
}
CORRUPTIONS = {
    "cut in half": lambda data, _: (text := json.dumps(data))[: len(text) // 2],
    "an HTML page": lambda *_: "<html><body>502 Bad Gateway</body></html>",
    "empty text": lambda *_: "",
    "null": lambda *_: "null",
    "wrapped": lambda data, _: json.dumps({"data": data}),
    "a field missing": with_field(dict.pop),
    "a field renamed": with_field(rename),
    "a field of another type": with_field(retype),
}
FAULTS = {
    **{("loop", name): partial(insert_calls, make) for name, make in LOOPS.items()},
    **{("runaway", name): partial(insert_calls, make) for name, make in RUNAWAYS.items()},
    **{("broken output", name): partial(corrupt_result, change) for name, change in CORRUPTIONS.items()},
}


def held_out(learned_from, tried_on, *, per_turn=False, seed=0):
    """The protocol's text, how many conversations it refuses, and by fault how many were caught and injected."""

    def runs(conversations):
        for number, messages in enumerate(conversations):
            yield from conversation_to_runs(messages, str(number), "", {}, per_turn=per_turn)

    text = suggest(runs(learned_from)).text()
    protocol = parse(text, name="the suggestion")

    def findings(messages):
        return {(each.step, each.rule) for run in audit(protocol, runs([messages])) for each in run.findings}

    rng, refused, caught, injected = random.Random(seed), 0, Counter(), Counter()
    for messages in tried_on:
        refused += bool(before := findings(messages))
        for fault, inject in FAULTS.items():
            if (faulty := inject(messages, rng)) is not None:
                injected[fault] += 1
                caught[fault] += bool(findings(faulty) - before)
    return text, refused, caught, injected


def successful(folder, tasks):
    records = json.loads((Path(folder) / "tau-bench" / "gpt-4o-airline.json").read_bytes())
    return [record["traj"] for record in records if record["reward"] == 1 and record["task_id"] in tasks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", action="store_true", help="print the figures for each fault")
    parser.add_argument("--per-turn", action="store_true", help="take each turn as a run")
    parser.add_argument("--seed", type=int, default=0, help="for where the faults go")
    options = parser.parse_args()
    if not (folder := os.environ.get("GOVERNOR_TEST_DATA")):
        print("Skipped: GOVERNOR_TEST_DATA is not set.")
        return
    for first, second in ((range(13), range(13, 25)), (range(13, 25), range(13))):
        learned_from, tried_on = successful(folder, first), successful(folder, second)
        _, refused, caught, injected = held_out(
            learned_from, tried_on, per_turn=options.per_turn, seed=options.seed
        )
        print(f"Learned from {len(learned_from)} conversations of tasks {first[0]} to {first[-1]}:")
        print(f"  refused {refused} of the {len(tried_on)} of tasks {second[0]} to {second[-1]}")
        print(
            f"  caught {caught.total()} of {injected.total()} faults ({caught.total() / injected.total():.1%})"
        )
        for kind in dict.fromkeys(kind for kind, _ in injected):
            faults = [fault for fault in injected if fault[0] == kind]
            print(f"    {kind}: {sum(map(caught.get, faults))} of {sum(map(injected.get, faults))}")
            for fault in faults if options.each else ():
                print(f"      {fault[1]}: {caught[fault]} of {injected[fault]}")


if __name__ == "__main__":
    main()
