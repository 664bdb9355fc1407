import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.errors import ProtocolError
from governor.protocol import Protocol, load, parse, warnings_for
from tests.support.paths import ROOT

SHIPPED = ROOT / "protocols"


def problems(source):
    with pytest.raises(ProtocolError) as caught:
        parse(source, name="p.yaml") if isinstance(source, str) else load(source)
    return str(caught.value).splitlines()


def tool(text):
    return f"tools:\n  t: {{{text}}}"


def limit(text):
    return tool(f"constraints: {{{text}}}")


def fallback(action, under="tools:\n  t:"):
    return f"{under} {{on_failure: [{{code: TIMEOUT, fallback_action: {action}}}]}}"


def states(text):
    return f"failure_states:\n  {text}"


MISTAKES = [
    ("budgett: {}", 1, "Unknown key. Did you mean `budget`?"),
    (limit("deny_content: [payment_card]"), 2, "Did you mean `payment_cards`?"),
    (limit("deny_content: [credit_cards]"), 2, "Did you mean `payment_cards`?"),
    (limit("deny_content: SSN"), 2, "Did you mean `us_ssns`?"),
    (limit("deny_content: 'emails, ibans'"), 2, "several names"),
    (limit("deny_content: ['a(']"), 2, "not a regular expression"),
    (limit("deny_content: [{pattern: 'a*'}]"), 2, "matches empty text"),
    (limit("deny_content: ['top\xa0plan']"), 2, "no-break space"),
    (limit("deny_content: [{regex: a}]"), 2, "{pattern: ...}"),
    (tool("max_calls: 3"), 2, "belongs under `constraints`"),
    ("budget: {total:2}", 1, "space after the colon"),
    ("task: a\ntask: b", 2, "repeated, first on line 1"),
    ("task: a\nTASK: b", 2, "repeated, first on line 1"),
    (limit("max_calls_per_task: 1, max_calls: 2"), 2, "another spelling of `max_calls_per_task`"),
    (states("states: {done: , DONE: }"), 2, "repeated"),
    ("- task: a", 1, "Expected a mapping of keys, not a list"),
    ("just words", 1, "Expected a mapping"),
    ("task: a\n---\ntask: b", 2, "second YAML document"),
    ("rules: {after: a}", 1, "Expected a list"),
    ("rules:\n- after: a", 2, "rules[0].raise: This key is required"),
    ("rules:\n- {after: a, rase: TIMEOUT}", 2, "Did you mean `raise`?"),
    ("rules:\n- {after: a, raise: BUDGET_EXCEEDED}", 2, "several codes"),
    ("rules:\n- {after: 'web_*', raise: TIMEOUT}", 2, "is a glob"),
    ("version: 2", 1, "not supported"),
    ("mode: shaddow", 1, "Did you mean `shadow`?"),
    ("planning:\n  macros:\n  - {match: a, plan: a.dot}", 3, "macros[0].plan: Cannot read a.dot"),
    ("planning: {macros: [{match: a, plan: 'digraph { A }'}]}", 1, "step A: It has no label"),
    ("budget: {total: -1}", 1, "negative"),
    ("budget: {total: .nan}", 1, "not a finite number"),
    ("budget: {total: .inf}", 1, "not a finite number"),
    ("budget: {total: true}", 1, "not a number"),
    ("budget: {total: 1000000.01}", 1, "limit of 1,000,000"),
    ("budget: {credits: {total: 1e7, per_1k_input: 1}}", 1, "limit of 1,000,000"),
    ("budget: {max_tokens: 1.5}", 1, "whole number"),
    ("budget: {max_tokens: 400.000}", 1, "thousands separator"),
    ("budget: {warn_at: 80}", 1, "0.8 or 80%"),
    ("budget: {prices: {m: {input: 1}}}", 1, "m.output: This key is required"),
    ("budget: {credits: {total: 5}}", 1, "Credits need rates"),
    ("budget: {shared: [{credits: 5}]}", 1, "Credits need rates"),
    ("budget: {shared: [{per: tenant}]}", 1, "limits nothing"),
    ("budget: {shared: [{total: x}]}", 1, "not a number"),
    ("execution: {timeout_seconds: 1:30}", 1, "not a number"),
    ("execution: {timeout_seconds: 0}", 1, "more than 0"),
    ("telemetry: {retention: 7}", 1, "has no unit"),
    ("budget:\n  total: 0,05", 2, "decimal comma"),
    ("budget: {total: 0,05}", 1, "budget.total: A comma splits this number"),
    ("budget: {max_tokens: 1,000}", 1, "thousands separator"),
    (limit("rate_limit: 1 call per 2,5 seconds"), 2, "decimal comma"),
    (limit("requires: 'args.n < 0,5'"), 2, "decimal comma"),
    (tool("spec: {input: {minimum: 0,5}}"), 2, "decimal comma"),
    ("tools:\n  t:\n    spec:\n      input:\n        minimum: 0,5", 5, "decimal comma"),
    ("task: \u201cbrief\u201d", 1, "Typographic quotes"),
    ("tools:\n  \u2018*\u2019: {}", 2, "Typographic quotes"),
    ('task: "brief\u201d\nmode: shadow', 1, "Typographic quotes"),
    (tool("spec: {input: {enum: [\u201ca\u201d]}}"), 2, "Typographic quotes"),
    (limit("requires: args.a == \u201cb\u201d"), 2, "Typographic quotes"),
    ("budget:\n\ttotal: 2", 2, "has a tab"),
    ("budget:\n  total: 2\n\tmax_tokens: 1", 3, "has a tab"),
    ("budget:\n\xa0\xa0total: 2", 2, "no-break space"),
    ("task:\xa0a\nmode: shadow", 1, "no-break space"),
    ("```yaml\ntask: a\n```", 1, "code fence"),
    ("task: a\n\x00", 2, "control character"),
    ("tools:\n  *: {}", 2, "glob in quotes"),
    ("budget: {total: 2\ntask: a", 2, "not valid YAML"),
    ("task: !!python/object:os.system x", 1, "as a tag"),
    ("tools:\n  t:\n    error_when: !result.ok", 3, "Quote text that starts with `!`"),
    (limit("rate_limit: fast"), 2, "not a rate"),
    (limit("after: 'a, b'"), 2, "several names"),
    (limit("allowed_domains: ['https://Example.org/a']"), 2, "Write `example.org`"),
    (limit("requires: 'args.n >'"), 2, "not valid CEL"),
    (limit("requires: arg.n > 1"), 2, "Did you mean `args`?"),
    (limit("approval: result.n > 1"), 2, "only after the call"),
    (limit("ensures: failure.code == 'A'"), 2, "only in an action"),
    (tool("spec: {input: {type: strng}}"), 2, "Did you mean `string`?"),
    (tool("spec: {input: {type: null}}"), 2, '"null" in quotes'),
    (tool("spec: {input: object}"), 2, "Expected a JSON Schema"),
    (tool("spec: {input: {enum: [010]}}"), 2, "leading zero"),
    (tool("spec: {input: {$ref: 'https://example.invalid/s'}}"), 2, "never fetched"),
    ("nodes:\n  n: {slo: {p95_ms: 1}}", 2, "Only a tool"),
    ("nodes:\n  n: {circuit_breaker: {}}", 2, "Only a tool"),
    (tool("on_failure: [{code: TIMEOUTT}]"), 2, "Did you mean `TIMEOUT`?"),
    (tool("on_failure: [{code: TIMEOUT}, {code: TOOL_CALL_TIMEOUT}]"), 2, "repeated"),
    (fallback("use_model, target: m"), 2, "does not fit the failure of a tool"),
    (fallback("pause_and_continue", "nodes:\n  n:"), 2, "does not fit the failure of a node"),
    (fallback("use_cached_if_available", "llm:"), 1, "does not fit the failure of a model"),
    (fallback("use_tool"), 2, "needs a target"),
    (fallback("use_tool, target: [a]"), 2, "needs a target"),
    (fallback("use_value"), 2, "needs a target"),
    (fallback("use_tol, target: a"), 2, "Did you mean `use_tool`?"),
    (fallback("finish, target: a"), 2, "take a target"),
    (fallback("finish, args: {a: '1'}"), 2, "take arguments"),
    (fallback("finish, backoff_seconds: 1"), 2, "Only `pause_and_continue`"),
    (states("escalation_policy: {on_error: use_value}"), 2, "not a choice here"),
    (states("definitions: [{code: PRICE_UNKNOWN, action: pause_and_continue}]"), 2, "does not fit"),
    (states("definitions: [{code: TIMEOUT, message: 'No {resorce}'}]"), 2, "Did you mean `{resource}`?"),
    (states("definitions: [{code: TIMEOUT, message: '{step.__class__}'}]"), 2, "not a placeholder"),
    (states("transitions: [{from: RUNING, on: TIMEOUT, to: A}]"), 2, "Did you mean `RUNNING`?"),
    (states("transitions: [{on: NOPE, to: A}]"), 2, "Unknown code `NOPE`"),
]


@pytest.mark.parametrize(("text", "line", "words"), MISTAKES)
def test_one_mistake_gives_one_problem_with_its_line(text, line, words):
    (problem,) = problems(text)
    assert problem.startswith(f"p.yaml:{line}: ")
    assert words in problem


def test_all_problems_come_at_once_in_the_order_of_the_file():
    found = problems("""\
tools:
  search:
    on_failure:
      - code: NO_SUCH_CODE
        retry_policy: {max_attempts: many}
        fallback_action: use_tool
    spec:
      output:
        properties:
          n: {minimum: low}
budget:
  totl: 2
""")
    assert [problem.split(": ")[:2] for problem in found] == [
        ["p.yaml:4", "tools.search.on_failure[0].code"],
        ["p.yaml:4", "tools.search.on_failure[0].target"],
        ["p.yaml:5", "tools.search.on_failure[0].retry_policy.max_attempts"],
        ["p.yaml:10", "tools.search.spec.output.properties.n.minimum"],
        ["p.yaml:12", "budget.totl"],
    ]


def test_a_dict_gives_the_key_path():
    found = problems({"budget": {"total": float("nan")}, "tools": {"t": {"spec": {"input": int}}}})
    assert [problem.split(": ")[1] for problem in found] == ["budget.total", "tools.t.spec.input"]


def test_a_protocol_built_in_code_is_checked_too():
    assert "Unknown code" in problems(Protocol(rules=[{"after": "a", "raise": "NOPE"}]))[0]


def test_a_long_list_of_problems_is_truncated():
    found = problems("\n".join(f"key{n}: 1" for n in range(5000)))
    assert len(found) == 101
    assert "more problems" in found[-1]


def test_a_message_contains_no_terminal_escape():
    assert "\x1b" not in problems({"\x1b[2J": 1})[0]


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 1


def test_limits_of_a_file():
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    assert "100,000 values" in problems(bomb)[0]
    assert "recursive" in problems("tools: &a {t: *a}")[0]
    assert "64 levels" in problems("a: " + "[" * 100_000)[0]
    assert "64 levels" in problems(f"a: &a {nested(40)}\nb: {str(nested(40)).replace('1', '*a ')}")[0]
    assert "1 MB" in problems("#" * 2**20 + "\n")[0]
    assert "1 MB" in problems(f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 20}]")[0]


def test_limits_of_a_dict():
    bomb, loop = [1], {}
    for _ in range(40):
        bomb = [bomb, bomb]
    loop["tools"] = loop
    assert "100,000 values" in problems({"rules": bomb})[0]
    assert "64 levels" in problems(loop)[0]
    assert "above the limit" in problems({"budget": {"total": 10**5000}})[0]
    assert "1 MB" in problems({"task": "x" * 2**21})[0]
    assert "64 levels" in problems({"tools": {"t": {"spec": {"input": nested(61)}}}})[0]
    assert load({"tools": {"t": {"spec": {"input": nested(60)}}}}).tools["t"].spec.input == nested(60)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "p.yaml"
    path.write_text("---\ntask: caf\xe9\nbudget:\n  total: 2\n...\n", encoding, newline=newline)
    assert load(path).hash == load({"task": "caf\xe9", "budget": {"total": 2}}).hash


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        *((text, "mode: enforce") for text in ("", " \n", "\ufeff", "# a: b\n# c\n", "---\n", "{}", "null")),
        ("# Our limits execution: max_steps: 5\n", "line breaks"),
    ],
)
def test_a_file_with_no_keys_is_an_error(tmp_path, text, hint):
    (tmp_path / "p.yaml").write_text(text, "utf-8")
    (problem,) = problems(tmp_path / "p.yaml")
    assert "p.yaml: The file has no keys" in problem and hint in problem


def test_keys_on_one_line_are_an_error():
    assert "line breaks" in problems("execution: max_steps: 5 budget: total: 1\n")[0]


@pytest.mark.parametrize("text", ["mode: enforce", "budget:\ntools:\nplanning:\nrules:\n-\n"])
def test_a_file_with_only_defaults_is_an_empty_protocol(tmp_path, text):
    (tmp_path / "p.yaml").write_text(text)
    assert load(str(tmp_path / "p.yaml")).hash == load({}).hash


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "latin.yaml").write_bytes("mode: shadow\ntask: caf\xe9\n".encode("latin-1"))
    (tmp_path / "large.yaml").write_bytes(b"#" * 2**21)
    assert "latin.yaml:2: This is not UTF-8" in problems(tmp_path / "latin.yaml")[0]
    assert "1 MB" in problems(tmp_path / "large.yaml")[0]
    assert "No such file" in problems(tmp_path / "absent.yaml")[0]
    assert "folder" in problems(tmp_path)[0]
    assert "not its text" in problems(Path("task: a\nmode: shadow"))[0]
    assert "not int" in problems(5)[0]


PIECES = [
    *"[]{},:-*&!|>'\"#\t\n ?%",
    "null",
    "true",
    "-1",
    "1e999",
    "0,5",
    "[]",
    "{}",
    "<<",
    "*escalate",
    "9" * 5000,
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(["support_ticket.yaml", "research_assistant.yaml"]), st.randoms(use_true_random=False))
def test_no_edit_ends_in_a_traceback(name, random):
    tokens = re.findall(r"[\w.]+|\W", re.sub(r"#.*", "", (SHIPPED / name).read_text()))
    words = [index for index, token in enumerate(tokens) if token.strip()]
    for index in random.sample(words, random.randint(1, 3)):
        tokens[index] = random.choice([*PIECES, *(tokens[at] for at in words[::4])])
    with suppress(ProtocolError):
        protocol = parse("".join(tokens), name=name)
        warnings_for(protocol)
        assert load(protocol.model_dump(by_alias=True, exclude_unset=True)).hash == protocol.hash
