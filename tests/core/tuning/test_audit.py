"""Audits of conversations: what is found, and what is left undecided rather than guessed."""

import gc
import logging
from decimal import Decimal

import pytest

from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard
from governor.engine.run import Run
from governor.protocol import load
from governor.tuning.audit import findings, guards
from governor.tuning.audit.auditor import Auditor, audit
from governor.tuning.audit.missing_data import MissingData
from tests.core.tuning.chats import chat, exchange, order, refund, runs_of
from tests.support.warned import user_warnings

ASKED = "Refund A1 and A2."


def audited(protocol, *chats, per_turn=False):
    return list(audit(load(protocol), runs_of(chats, per_turn=per_turn)))


def limits(name, **constraints):
    return {"tools": {name: {"constraints": constraints}}}


def found(run):
    return [(each.step, each.rule.rpartition(".")[2], each.effect) for each in run.findings]


def undecided(run):
    gaps = {gap.reason: gap for gap in MissingData}
    return {
        each.rule: gaps[each.reason] for each in run.undecided if gaps[each.reason] is not MissingData.SCHEMA
    }


def together(*calls):
    return [{"role": "user", "content": ASKED}, *exchange(*calls), {"role": "assistant", "content": "Done."}]


def test_a_finding_has_its_step_place_rule_and_action():
    (run,) = audited(limits("refund", after="get_order"), chat(refund(1), order(1), refund(1)))
    (finding,) = run.findings
    assert (finding.step, finding.place, finding.rule) == (
        "refund#1",
        "message 2",
        "tools.refund.constraints.after",
    )
    assert (finding.code, finding.action, finding.first) == ("TOOL_CALL_INVALID", "retry_or_degrade", True)
    assert (run.stopped, run.saved.tool_calls, run.saved.model_calls) == (False, 1, 0)


def test_shadow_mode_is_audited_as_if_enforced():
    protocol, messages = {"execution": {"max_steps": 2}}, chat(order(1), order(2), order(3))
    assert audited(protocol | {"mode": "shadow"}, messages) == audited(protocol, messages)
    assert found(audited(protocol, messages)[0]) == [("model#3", "max_steps", "refused")]


@pytest.mark.parametrize("model", [None, "mine"])
def test_a_stop_saves_the_rest_and_says_what_is_estimated_or_unpriced(model):
    budget = {
        "prices": {"mine": {"input": 1000, "output": 1000}},
        "allocations": {"llm": {"model": model}, "tool": {"get_order": {"cost_per_call": 5}}},
    }
    (run,) = audited({"execution": {"max_steps": 2}, "budget": budget}, chat(order(1), order(2), order(3)))
    saved = run.saved
    assert (run.stopped, saved.model_calls, saved.tool_calls, saved.estimated_calls) == (True, 2, 1, 2)
    assert saved.tokens > 100
    assert (saved.usd, saved.unpriced_calls) == ((5 + Decimal(saved.tokens) / 1000, 0) if model else (5, 2))


def test_one_refusal_does_not_cause_others_and_later_ones_are_marked():
    protocol = {
        "tools": {
            "get_order": {"constraints": {"grounded": ["id"]}},
            "refund": {
                "constraints": {"after": "get_order", "requires": "args.amount <= results.get_order.total"}
            },
        }
    }
    (run,) = audited(protocol, chat(order(9), refund(9), refund(9, 500)))
    assert [(each.step, each.first) for each in run.findings] == [("get_order#1", True), ("refund#2", False)]


def test_a_thread_carries_over_its_turns_even_past_a_stop_but_not_to_the_next_conversation():
    protocol = limits("refund", after="get_order") | {"execution": {"max_steps": 2}}
    wander = [("search", {"q": number}, "nothing") for number in range(2)]
    runs = audited(protocol, chat(*wander, order(1)) + chat(refund(1)), chat(refund(1)), per_turn=True)
    assert list(map(found, runs)) == [
        [("model#3", "max_steps", "refused")],
        [],
        [("refund#1", "after", "refused")],
    ]
    assert runs[2].findings[0].first


def test_a_tools_own_error_is_a_finding_only_if_the_run_would_stop_for_it():
    protocol, messages = (
        {"tools": {"*": {"error_when": 'text == "Error"'}}},
        chat(("pay", {}, "Error"), order(1)),
    )
    assert found(audited(protocol, messages)[0]) == []
    protocol["failure_states"] = {"definitions": [{"code": "EXECUTION_ERROR", "level": "FATAL"}]}
    assert found(audited(protocol, messages)[0]) == [("pay#1", "failure_states", "escalated")]


def test_a_final_state_is_a_finding_only_if_a_call_came_after_it():
    protocol = {
        "tools": {"refund": {"enters": "PAID"}},
        "failure_states": {"states": {"PAID": {"final": True}}},
    }
    fine, cut = audited(protocol, chat(refund(1)), chat(refund(1), order(1), order(2)))
    assert (found(fine), fine.stopped) == ([], False)
    assert (found(cut), cut.saved.tool_calls) == ([("get_order#1", "final", "refused")], 2)


def test_a_warning_is_no_finding():
    protocol = {
        "rules": [{"after": "refund", "raise": "NOTED"}],
        "failure_states": {"definitions": [{"code": "NOTED", "level": "WARNING"}]},
    }
    (run,) = audited(protocol, chat(refund(1)))
    assert (run.findings, [each.rule for each in run.warnings]) == ((), ["rules[0]"])


def test_a_forced_call_is_named_once_and_the_recording_goes_on():
    handoff = {"code": "ODD", "action": "call_tool", "target": "handoff"}
    protocol = {"rules": [{"after": "refund", "raise": "ODD"}], "failure_states": {"definitions": [handoff]}}
    (run,) = audited(protocol, chat(refund(1), order(1)))
    assert [(each.step, each.action) for each in run.findings] == [("refund#1", "call_tool")]


FAILING = {"error_when": "true", "on_failure": [{"code": "EXECUTION_ERROR", "retry_policy": {}}]}
FATAL = {"failure_states": {"definitions": [{"code": "EXECUTION_ERROR", "level": "FATAL"}]}}


@pytest.mark.parametrize(
    ("protocol", "rule", "gap"),
    [
        (limits("refund", rate_limit="1 per day"), "tools.refund.constraints.rate_limit", MissingData.TIMES),
        (
            limits("refund", timeout_seconds=1e-3),
            "tools.refund.constraints.timeout_seconds",
            MissingData.TIMES,
        ),
        (limits("refund", max_concurrent=1), "tools.refund.constraints.max_concurrent", MissingData.TIMES),
        ({"execution": {"timeout_seconds": 1e-3}}, "execution.timeout_seconds", MissingData.TIMES),
        ({"budget": {"shared": [{"window": "day", "total": 0}]}}, "budget.shared[0]", MissingData.TIMES),
        ({"budget": {"shared": [{"per": "tenant", "total": 0}]}}, "budget.shared[0]", MissingData.CAP_OWNER),
        ({"budget": {"total": 0}}, "budget.total", MissingData.USAGE),
        (
            limits("refund", requires="spent.tokens > 1"),
            "tools.refund.constraints.requires",
            MissingData.USAGE,
        ),
        (
            limits("refund", requires='labels.tier == "a"'),
            "tools.refund.constraints.requires",
            MissingData.LABELS,
        ),
        (limits("refund", approval=True), "tools.refund.constraints.approval", MissingData.APPROVAL),
        (
            limits("refund", after="vet") | {"nodes": {"vet": {"idempotent": True}}},
            "tools.refund.constraints.after",
            MissingData.NODES,
        ),
        ({"tools": {"refund": FAILING}, **FATAL}, "tools.refund.on_failure", MissingData.RECOVERY),
    ],
)
def test_what_a_file_lacks_is_named_and_is_no_finding(protocol, rule, gap):
    (run,) = audited(protocol, chat(refund(1), refund(2)))
    assert (run.findings, undecided(run)[rule]) == ((), gap)


def test_a_tools_own_schema_is_undecided_unless_the_protocol_has_one():
    (without,) = audited({}, chat(refund(1)))
    (given,) = audited({"tools": {"refund": {"spec": {"input": {"type": "object"}}}}}, chat(refund(1)))
    assert ([each.reason for each in without.undecided], given.undecided) == ([MissingData.SCHEMA.reason], ())


def test_a_call_that_was_never_answered_leaves_what_depends_on_it_undecided():
    (run,) = audited(limits("refund", after="get_order"), chat(order(1))[:2] + chat(refund(1)))
    assert (run.findings, undecided(run)["tools.refund.constraints.after"]) == ((), MissingData.NO_OUTCOME)


@pytest.mark.parametrize(
    ("status", "entry", "named"),
    [({}, {}, True), ({"status": "success"}, {}, False), ({}, {"error_when": "false"}, False)],
)
def test_a_text_that_may_be_an_error_is_named_where_a_rule_depends_on_it(status, entry, named):
    messages = chat(("vet", {}, "Denied"), refund(1))
    messages[2] |= status
    (run,) = audited({"tools": {"vet": entry, **limits("refund", after="vet")["tools"]}}, messages)
    assert undecided(run) == ({"tools.vet.error_when": MissingData.ERROR_STATUS} if named else {})


def test_usage_in_a_file_finds_a_run_that_overspent():
    reply = {"type": "ai", "content": "Hm.", "usage_metadata": {"input_tokens": 600, "output_tokens": 10}}
    turn = [{"type": "human", "content": "Go."}, reply]
    under, over = audited({"budget": {"max_tokens": 1000}}, turn, turn * 2)
    assert (found(under), undecided(under)) == ([], {"budget.max_tokens": MissingData.HOLD})
    assert (found(over), over.saved.tokens) == ([("model#2", "max_tokens", "refused")], 610)


@pytest.mark.parametrize(
    ("constraints", "calls"),
    [
        ({"after": "get_order"}, [order(1), refund(1)]),
        ({"requires": "calls.get_order > 0"}, [order(1), refund(1)]),
        ({"requires": "results.get_order.total > 0"}, [refund(1), order(1)]),
        ({"grounded": ["id"]}, [order(7), refund(7)]),
        ({"max_repeats": 1}, [refund(1), refund(1)]),
    ],
)
def test_a_race_between_the_calls_of_one_reply_is_undecided(constraints, calls):
    (run,) = audited(limits("refund", **constraints), together(*calls))
    assert (run.findings, undecided(run)) == (
        (),
        {f"tools.refund.constraints.{next(iter(constraints))}": MissingData.PARALLEL},
    )


def test_parallel_calls_are_decided_where_their_order_does_not_matter():
    protocol = limits("refund", after="get_order", max_calls=1)
    (run,) = audited(protocol, chat(order(1)) + together(order(2), refund(1), refund(2)))
    assert (found(run), undecided(run)) == ([("refund#2", "max_calls_per_task", "refused")], {})


def test_which_of_two_parallel_results_stays_is_undecided():
    (run,) = audited(
        limits("refund", requires="results.get_order.id == args.id"),
        together(order(1), order(2)) + chat(refund(1)),
    )
    assert (run.findings, undecided(run)) == ((), {"tools.refund.constraints.requires": MissingData.PARALLEL})


def test_a_guard_that_is_added_later_is_audited(monkeypatch):
    class RoundSums(Guard):
        id = "RoundSums"
        applies = staticmethod(lambda policy: policy.name == "refund")

        async def admit(self, attempt):
            if attempt.call.args["amount"] % 5:
                raise self.invalid_call("Not a round sum")

    for module in (guards, findings):
        monkeypatch.setattr(module, "GUARDS", (*module.GUARDS, RoundSums))
    assert found(audited({}, chat(refund(1, 5), refund(1, 7)))[0]) == [("refund#2", "round_sums", "refused")]


def test_nothing_is_logged_or_warned_and_warnings_become_notes(caplog, recwarn):
    caplog.set_level(logging.DEBUG)
    entry = {"enters": "PAID", "constraints": {"max_calls": 1, "allowed_domains": ["example.org"]}}
    with Auditor(load({"tools": {"refund": entry}})) as auditor:
        (run,) = auditor.audit(runs_of([chat(refund(1), refund(2))]))
    assert run.findings and "found nothing to check" in auditor.notes[0]
    assert (caplog.records, user_warnings(recwarn)) == ([], [])
    logging.getLogger("governor.events").info("the application's own")
    assert len(caplog.records) == 1


def test_an_entry_that_no_step_matches_is_noted():
    entries = {name: {"idempotent": True} for name in ("get_*", "refnud")}
    with Auditor(load({"tools": entries})) as auditor:
        list(auditor.audit(runs_of([chat(order(1), refund(1))])))
    assert auditor.notes == ["No recorded step matches tools.refnud."]


@pytest.mark.slow
def test_runs_and_steps_do_not_pile_up():
    def alive():
        gc.collect()
        return sum(type(each) in (Run, Attempt) for each in gc.get_objects())

    with Auditor(load(limits("refund", after="get_order"))) as auditor:
        before = alive()
        runs = sum(1 for _ in auditor.audit(runs_of([chat(refund(1)) * 2] * 50, per_turn=True)))
        assert (runs, alive() - before <= 0) == (100, True)
