from decimal import Decimal

import pytest
import yaml
from pydantic import ValidationError

from governor.failures.codes import expand_code
from governor.protocol import Protocol, load, parse, warnings_for
from governor.protocol.model import Budget


def read(text):
    return parse(text, name="p.yaml")


def tool(text):
    return read(f"tools:\n  t: {text}").tools["t"]


def test_an_empty_protocol_has_the_defaults():
    protocol = load({})
    assert (protocol.version, protocol.task, protocol.mode) == ("1.0", "default", "enforce")
    assert (protocol.execution.max_steps, protocol.execution.max_refusals) == (None, 10)
    assert (protocol.budget.total, protocol.budget.credits, protocol.budget.warn_at) == (None, None, 0.8)
    assert protocol.budget.allocations.llm.min_output_tokens == 256
    assert protocol.failure_states.escalation_policy.on_fatal == "stop_and_report"
    assert protocol.telemetry.retention == 604_800
    entry = protocol.entry("tool", "any")
    assert (entry.cache.scope, entry.cache.max_age_seconds) == ("thread", 3600)
    assert (entry.idempotent, entry.circuit_breaker, entry.constraints.max_wait_seconds) == (False, None, 30)


def test_the_model_is_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        load({}).budget.total = 1


@pytest.mark.parametrize(
    ("written", "amount"),
    [
        ("2", "2"),
        ('"$2.00"', "2"),
        ("0.05 USD", "0.05"),
        ("1e-3", "0.001"),
        ("010", "10"),
        ("1_000", "1000"),
        (".5", "0.5"),
        ("123456.123456789012345678", "123456.123456789012345678"),
        ("1000000", "1000000"),
    ],
)
def test_amounts_are_exact(written, amount):
    assert read(f"budget: {{total: {written}}}").budget.total == Decimal(amount)


def test_a_float_in_a_dict_is_the_decimal_that_was_typed():
    assert load({"budget": {"total": 0.1}}).budget.total == Decimal("0.1")


@pytest.mark.parametrize(
    ("written", "calls", "period"),
    [
        ("rate_limit: 1 call per 2 seconds", 1, 2),
        ("rate_limit: 30/minute", 30, 60),
        ("rate_limit: 10 Requests per Hour", 10, 3600),
        ("rate_limit: 5 / 0.5s", 5, 0.5),
        ("rate_limit: {calls: 3, period: 9}", 3, 9),
        ("rate_limit_seconds: 2.5", 1, 2.5),
    ],
)
def test_rates(written, calls, period):
    limit = tool(f"{{constraints: {{{written}}}}}").constraints.rate_limit
    assert (limit.calls, limit.period) == (calls, period)


def test_spellings_are_normalised():
    entry = tool(
        "{idempotent: Yes, enters: done, sets: {seen: true, n: 1}, on_failure: [{code: tool_call_timeout, "
        "fallback_action: FINISH}], constraints: {max_calls: '3', approval: TRUE, after: login, "
        "timeout_seconds: 2 min, allowed_domains: '*.Example.ORG.'}}"
    )
    assert (entry.idempotent, entry.enters, entry.sets) == (True, "DONE", {"seen": "true", "n": "1"})
    assert (entry.on_failure[0].code, entry.on_failure[0].fallback_action) == ("TIMEOUT", "finish")
    limits = entry.constraints
    assert (limits.max_calls_per_task, limits.approval, limits.timeout_seconds) == (3, "true", 120)
    assert (limits.after, limits.allowed_domains) == (("login",), ("*.example.org",))


def test_names_that_yaml_1_1_would_change_stay_as_typed():
    protocol = read("task: 1.10\ntools: {no: , off: , 010: , 1:30: {constraints: {after: [on, 007]}}}")
    assert (protocol.task, list(protocol.tools)) == ("1.10", ["no", "off", "010", "1:30"])
    assert protocol.tools["1:30"].constraints.after == ("on", "007")


def test_a_schema_is_kept_as_written():
    entry = tool(
        "{spec: {input: false, output: {default: , required: [], properties: {Day: {const: 2024-01-02}, "
        "on: {enum: [NO, null, '', 1e-3, 7, '7', 1:30]}}}}}"
    )
    assert entry.spec.input is False
    assert entry.spec.output == {
        "default": None,
        "required": [],
        "properties": {
            "Day": {"const": "2024-01-02"},
            "on": {"enum": ["NO", None, "", 0.001, 7, "7", "1:30"]},
        },
    }


@pytest.mark.parametrize(
    ("written", "value"), [("null", None), ("''", ""), ("[]", []), ("{A: }", {"A": None})]
)
def test_use_value_takes_any_json_value(written, value):
    entry = tool(f"{{on_failure: [{{code: TIMEOUT, fallback_action: use_value, target: {written}}}]}}")
    assert entry.on_failure[0].target == value


def test_an_empty_list_allows_nothing_but_an_empty_key_is_absent():
    states = read(
        "failure_states: {states: {A: {allow_tools: []}, B: {allow_tools: }}}"
    ).failure_states.states
    assert (states["A"].allow_tools, states["B"].allow_tools) == ((), None)


def test_a_transition_read_by_a_yaml_1_1_loader():
    data = yaml.safe_load("failure_states: {transitions: [{on: timeout, to: slow}]}")
    (transition,) = load(data).failure_states.transitions
    assert (transition.from_, transition.on, transition.to) == ("*", "TIMEOUT", "SLOW")


def test_merge_keys_are_overridden_by_own_keys_and_earlier_merges():
    tools = read("""
tools:
  a: &a {idempotent: true, description: first}
  b: &b {enters: B, description: second}
  c: {idempotent: false, <<: [*a, *b]}
""").tools
    assert (tools["c"].idempotent, tools["c"].description, tools["c"].enters) == (False, "first", "B")


LAYERED = """
budget:
  allocations:
    tool: {"*": {cost_per_call: 0.01, total: 1}, web_search: {total: 0.5}}
tools:
  web_search:
    idempotent: false
    spec: {output: {type: array}}
    circuit_breaker: {failures: 2}
    sets: {b: "2"}
    on_failure: [{code: TIMEOUT, fallback_action: finish}]
  "web_*":
    constraints: {max_calls: 5}
    spec: {input: {type: object}, output: {minItems: 1}}
  "*":
    idempotent: true
    constraints: {max_calls: 9, max_repeats: 3}
    circuit_breaker: {reset_seconds: 7}
    sets: {a: "1", b: "1"}
    on_failure: [{code: NETWORK_ERROR, retry_policy: {}}, {code: TIMEOUT, retry_policy: {}}]
"""


def test_the_most_specific_entry_wins_key_by_key():
    entry = read(LAYERED).entry("tool", "web_search")
    assert entry.idempotent is False
    assert (entry.constraints.max_calls_per_task, entry.constraints.max_repeats) == (5, 3)
    assert (entry.spec.input, entry.spec.output) == ({"type": "object"}, {"type": "array"})
    assert (entry.circuit_breaker.failures, entry.circuit_breaker.reset_seconds) == (2, 7)
    assert entry.sets == {"a": "1", "b": "2"}
    retried = [(each.code, each.retry_policy is not None) for each in entry.on_failure]
    assert retried == [("TIMEOUT", False), ("NETWORK_ERROR", True)]


def test_pools_merge_and_only_a_real_entry_lists_a_tool():
    protocol = read(LAYERED)
    pool = protocol.tool_pool("web_search")
    assert (pool.cost_per_call, pool.total) == (Decimal("0.01"), Decimal("0.5"))
    assert [protocol.lists("tool", name) for name in ("web_search", "web_get", "pay")] == [True, True, False]
    assert not protocol.lists("node", "web_search")
    assert read("tools:\n  pay:\n").lists("tool", "pay")


def test_equivalent_spellings_have_one_hash():
    one = read("""
version: 1
Budget: {total: "$2.00", max_tokens: , estimate: BOUND}
tools: {b: {spec: }, a: {constraints: {max_calls: "3", rate_limit_seconds: 2}}}
telemetry: {retention: 1 week}
""")
    limits = {"rate_limit": "1 call per 2 seconds", "max_calls_per_task": 3}
    other = load({"tools": {"a": {"constraints": limits}, "b": {}}, "budget": Budget(total=2)})
    assert one.hash == other.hash
    assert one.hash.startswith("sha256:")
    assert load(one.model_dump(by_alias=True, exclude_unset=True)).hash == one.hash
    assert load({}).hash == Protocol().hash != one.hash


def test_a_change_of_meaning_changes_the_hash():
    protocol = read(LAYERED)
    assert protocol.hash != read(LAYERED.replace("    idempotent: false\n", "")).hash
    assert protocol.hash != protocol.model_copy(update={"mode": "shadow"}).hash


def test_budget_exceeded_covers_both_budget_codes():
    assert expand_code("BUDGET_EXCEEDED") == ("BUDGET_EXCEEDED_LLM", "BUDGET_EXCEEDED_TOOL")
    assert expand_code("TIMEOUT") == ("TIMEOUT",)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("llm: {on_failure: [{code: TIMEOUT, retry_policy: {max_attempts: 1}}]}", "never retries"),
        ("tools: {'a*': {on_failure: [{code: TIMEOUT, retry_policy: {}}]}, b: {idempotent: true}}", "glob"),
        ("budget: {total: 1, allocations: {llm: {total: 2}}}", "llm.total: 2 is above `budget.total`"),
        ("budget: {total: 1, allocations: {tool: {a: {cost_per_call: 2}}}}", "2 for one call is above"),
        ("budget: {allocations: {tool: {a: {total: 2}}}}", "cost nothing"),
        ("failure_states: {definitions: [{code: TIMEOUTT}]}", "Did you mean `TIMEOUT`"),
        ("failure_states: {definitions: [{code: TIMEOUT, action: pause_and_continue}]}", "node or model"),
        ("failure_states: {definitions: [{code: MAX_ITERATIONS_REACHED, action: ask_human}]}", "always ends"),
        ("failure_states: {states: {LOST: {final: true}}}", "states.LOST"),
        (
            "unlisted_tools: deny\n"
            "llm: {on_failure: [{code: TIMEOUT, fallback_action: call_tool, target: x}]}",
            "denied",
        ),
    ],
)
def test_warnings(text, warning):
    (found,) = warnings_for(read(text))
    assert warning in found


def test_a_sound_protocol_has_no_warnings():
    assert warnings_for(read(LAYERED)) == []
