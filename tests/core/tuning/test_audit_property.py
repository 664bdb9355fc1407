"""An audit of a recorded run names the same first refusal as enforcing the protocol live."""

import json
import re
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from langchain_core.messages import convert_to_openai_messages, messages_to_dict

from governor import Governor
from governor.protocol import load
from governor.tuning.audit.auditor import audit
from governor.tuning.audit.missing_data import MissingData
from governor.tuning.history.sources import from_files, from_store
from tests.core.tuning.drawn import act, draw

SEEDS = 40
"""For each of sync and async."""
OWN_FAILURES = ("EXECUTION_ERROR", "NETWORK_ERROR")
STEERING = ("stop_and_report", "finish", "ask_human")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def first_live(reports):
    """The first time that the protocol changed a run, read from the stored steps alone."""
    for number, report in enumerate(reports):
        for step in sorted(report.steps, key=lambda step: step.ended_at):
            if "filtered" in step.marks:
                return number, step.id, "filtered"
            for failure in step.failures:
                changed = failure.action != "continue_with_log" or failure.code == "OUTPUT_CLAMPED"
                if failure.code in OWN_FAILURES:
                    changed = failure.action in STEERING
                if changed or step.status == "refused":
                    return number, step.id, failure.code, failure.action, timeless(failure.message)
    return ()


def named(number, finding):
    if finding.effect == "filtered":
        return number, finding.step, "filtered"
    return number, finding.step, finding.code, finding.action, timeless(finding.message)


def timeless(message):
    return re.sub(r"in [\d.e+]+ seconds| (raised \w+|failed):.*", "", message)


def first_audited(runs):
    return next((named(number, run.findings[0]) for number, run in enumerate(runs) if run.findings), ())


def saved_as(histories, convert):
    records = ({"tenant": f"t{number}", "messages": convert(each)} for number, each in enumerate(histories))
    (path := Path("chats.jsonl")).write_text("".join(json.dumps(record) + "\n" for record in records))
    return [path]


def gaps_in(runs):
    return {
        (each.rule, each.reason)
        for run in runs
        for each in run.undecided
        if each.reason != MissingData.SCHEMA.reason
    }


def compare(seed, drive):
    """Gives the rule of the first refusal, and whether the messages alone were enough to name it."""
    case, per_turn = draw(seed), seed % 3 > 0
    protocol = load(case.protocol)
    watching = (
        case.protocol | {"mode": "shadow"}
        if seed % 5 == 0
        else {"task": "shop", "telemetry": {"capture": "full"}}
    )
    recorder, enforcer = Governor(watching, store="memory://"), Governor(protocol, store="memory://")
    histories = act(case, recorder, drive, per_turn=per_turn)
    cuts_fetch = protocol.entry("tool", "fetch").constraints.timeout_seconds
    act(case, enforcer, drive, per_turn=per_turn, fetch_seconds=2 if cuts_fetch else 0)
    live = first_live(enforcer.runs(limit=100)[::-1])

    # From the store it is the same, always. `error_when` rewords a result, and so the figures of later prompts;
    # and no recording says whether a fallback would have worked.
    lookup = protocol.entry("tool", "lookup")
    stands_in = any(each.fallback_action == "use_tool" for each in lookup.on_failure)
    exact = slice(3 if stands_in else 4 if lookup.error_when else None)
    stored = list(audit(protocol, from_store(recorder._engine.store)))
    assert first_audited(stored)[exact] == live[exact], (seed, first_audited(stored), live)
    rule = next((run.findings[0].rule for run in stored if run.findings), None)

    # So it is from the enforced run itself, unless the protocol put something in the result's place.
    again = list(audit(protocol, from_store(enforcer._engine.store)))
    replaced = "filtered" in live or "use_value" in live
    assert first_audited(again)[exact] == live[exact] or (replaced and gaps_in(again)), (
        seed,
        first_audited(again),
        live,
    )

    files = saved_as(histories, messages_to_dict if seed % 2 else convert_to_openai_messages)
    read = list(audit(protocol, from_files(files, per_turn=per_turn)))
    found = [nameless(named(number, each)) for number, run in enumerate(read) for each in run.findings]
    if next(iter(found), ()) == nameless(live):
        return rule, True

    # Else the messages lack something, and the audit says what.
    gaps = gaps_in(read)
    if not any(
        reason in (MissingData.ERROR_STATUS.reason, MissingData.NO_OUTCOME.reason) for _, reason in gaps
    ):
        assert live and not (found and found[0][0] < live[0]), (seed, found, live)
        in_the_same_reply = nameless(live) in found and any(
            isinstance(each, list) for each in replies_of(case)
        )
        assert in_the_same_reply or any(names(each, rule) for each, _ in gaps), (seed, live, gaps)
    return rule, False


def nameless(first):
    """OpenAI's messages do not name the model."""
    return tuple(
        str(part).replace("scripted#", "model#") if n == 1 else part for n, part in enumerate(first[:3])
    )


def replies_of(case):
    return [reply for turns in case.conversations for _, replies in turns for reply in replies]


def names(undecided, rule):
    return fnmatchcase(rule, undecided.partition("[")[0] + "*") or undecided.startswith(rule)


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_first_refusal_is_the_same_as_live(drive):
    seeds = range(drive.is_async * SEEDS, (drive.is_async + 1) * SEEDS)
    results = [compare(seed, drive) for seed in seeds]
    rules = Counter(rule for rule, _ in results)
    assert len(rules) >= 12 and 3 <= rules[None] <= SEEDS / 2, "the draws have become too narrow"
    assert sum(same for _, same in results) >= SEEDS / 2
