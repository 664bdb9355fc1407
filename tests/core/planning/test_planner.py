import re

import pytest
from langgraph.store.memory import InMemoryStore

from governor import Governor, PlanError, ProtocolError, RunStopped, StepFailed
from governor.plan_format.reader import read_plan
from governor.plan_format.writer import write_plan
from governor.protocol import load
from governor.testing import ScriptedModel
from tests.core.planning.planning import INPUTS, api, asked, governor
from tests.core.planning.samples import CALLS, CLEAN, OPERATIONS, echo, fetch_sales, graph, step

WRITTEN = write_plan(read_plan(CLEAN))
WRONG = CLEAN.replace("fetch_rates", "get_rates").replace("$sales", "$sale")


def test_a_reply_becomes_a_clean_plan_that_runs(plan, openai_server):
    gov, server = governor(), openai_server([f"Here you are:\n```dot\n{CLEAN}```"])
    dot = plan(gov, server.model())
    assert dot == WRITTEN and not CALLS
    assert gov.execute(dot, OPERATIONS, INPUTS)["report"] == [20.0, 40.0]


def test_reading_the_memory_follows_the_ttl_settings_of_its_store(plan):
    refreshed = []

    class Memory(InMemoryStore):
        def batch(self, ops):
            refreshed.extend(op.refresh_ttl for op in ops)
            return super().batch(ops)

        async def abatch(self, ops):
            return self.batch(ops)

    memory = Memory()
    memory.ttl_config = {"refresh_on_read": False}
    plan(governor(), ScriptedModel([CLEAN]), memory=memory)
    assert refreshed == [False]


def test_without_a_memory_the_namespace_may_be_none(plan):
    assert plan(governor(), ScriptedModel([CLEAN]), namespace=None) == WRITTEN


def test_the_model_is_told_the_signatures_and_the_names_but_no_values(plan):
    memory, model = InMemoryStore(), ScriptedModel([graph(step("A", "echo", "{memory.home.city}"))])
    memory.put(("user",), "home", {"city": "Tromsø"})
    memory.put(("user", "below"), "other", {"n": 1})
    plan(governor(), model, inputs={"rows": [{"pin": 4321}]}, memory=memory, namespace=("user",))
    assert "fetch_sales(user_id: integer, limit?: integer) -> [number]: A user's sales." in asked(model)
    assert "fetch_rates() -> {usd: number, date: string}" in asked(model)
    assert "Inputs: rows: [{pin: integer}], memory.home: {city: string}\n" in asked(model)
    assert "4321" not in asked(model) and "Tromsø" not in asked(model)


def test_the_examples_in_the_prompt_are_valid_plans_for_their_own_operations(plan):
    plan(governor(), model := ScriptedModel([CLEAN]))
    _, *examples, _ = (str(each.text) for each in model.requests[0].messages)
    assert examples
    for question, answer in zip(examples[::2], examples[1::2], strict=True):
        operations = [
            api(
                name,
                dict.fromkeys(re.findall(r"(\w+)\??:", takes), True),
                dict.fromkeys(re.findall(r"(\w+):", gives), True),
                optional=re.findall(r"(\w+)\?:", takes),
            )
            for name, takes, gives in re.findall(r"^(\w+)\((.*)\) -> \{(.*)\}", question, re.M)
        ]
        dot = plan(governor(), ScriptedModel([answer]), inputs=["plate"], operations=operations)
        assert len(read_plan(dot).steps) == len(re.findall(r"\w\(", answer))


def test_a_rejected_plan_goes_back_with_its_problems_within_one_run(plan):
    gov, model = governor(), ScriptedModel([WRONG, "I cannot draw.", CLEAN])
    assert plan(gov, model) == WRITTEN
    assert "step B: There is no operation `get_rates`" in asked(model, 1) and "`sale`" in asked(model, 1)
    assert model.requests[1].messages[-2].text == WRONG.strip()
    assert len(model.requests[2].messages) == len(model.requests[1].messages)
    (run,) = gov.runs()
    assert run.status == "completed" and run.spent.tokens
    assert sorted(each.id for each in run.steps) == ["planner#1", "scripted#1", "scripted#2", "scripted#3"]


@pytest.mark.parametrize("repairs", [0, 3])
def test_repairs_are_limited(plan, repairs):
    gov, model = governor(planning={"max_repairs": repairs}), ScriptedModel([WRONG], repeat=True)
    with pytest.raises(PlanError) as raised:
        plan(gov, model)
    assert [each.step for each in raised.value.problems] == ["B", "C"]
    assert (len(model.requests), gov.runs()[0].status, CALLS.total()) == (repairs + 1, "failed", 0)


@pytest.fixture
def with_macros(tmp_path):
    (folder := tmp_path / "config" / "plans").mkdir(parents=True)
    (folder / "sales.dot").write_text(CLEAN, encoding="utf-16")
    (file := folder.parent / "protocol.yaml").write_text(
        "planning:\n  macros:\n"
        "    - {match: '(?i)SALES', tasks: [fetch_data, write_report], plan: plans/sales.dot}\n"
        "    - {match: ., tasks: [anything_else]}\n"
    )
    return file


def test_the_first_macro_that_matches_gives_the_tasks_and_the_last_resort(plan, with_macros):
    gov, model = Governor(with_macros, store="memory://"), ScriptedModel([WRONG], repeat=True)
    assert plan(gov, model) == WRITTEN and len(model.requests) == 3
    assert "fetch_data, write_report" in asked(model) and "anything_else" not in asked(model)
    with pytest.raises(PlanError):
        plan(gov, model, "Something else")
    with pytest.raises(PlanError, match=r"stored plan: line 2, step A: Nothing gives `\{user_id\}`"):
        plan(gov, model, inputs=None)


def test_a_stored_plan_is_part_of_the_protocol(with_macros):
    before, stored = load(with_macros), with_macros.parent / "plans" / "sales.dot"
    stored.write_text(CLEAN.replace("usd", "eur"))
    assert load(with_macros).hash != before.hash
    stored.write_text(CLEAN.replace("A -> C", "C -> A"))
    with pytest.raises(ProtocolError, match=r"yaml:3: .* plans/sales.dot: line 2, step A: .* cycle"):
        load(with_macros)
    assert load(before.model_dump(by_alias=True, exclude_unset=True)).hash == before.hash


@pytest.mark.parametrize(
    "reply",
    [
        "[ERROR] insufficient_context: which year?",
        "I am sorry. [ERROR] Insufficient context - which year?",
        "// [START_GRAPH]\n// [ERROR] insufficient_context\n// which year?\n// [END_GRAPH]",
        f"{CLEAN}\n[ERROR] insufficient_context which year?",
    ],
)
def test_nothing_is_guessed_when_the_model_lacks_context(plan, with_macros, reply):
    model = ScriptedModel([reply])
    with pytest.raises(PlanError, match=r"insufficient_context: which year\?"):
        plan(Governor(with_macros, store="memory://"), model)
    assert len(model.requests) == 1


def test_a_plan_may_mention_the_words(plan):
    assert plan(governor(), ScriptedModel([f"No need for [ERROR] insufficient_context:\n{CLEAN}"])) == WRITTEN


@pytest.mark.parametrize(
    ("own", "llm", "sent"),
    [({}, {}, 4096), ({"max_tokens": 9000}, {}, 9000), ({}, {"max_output_tokens": 300}, 300)],
)
def test_the_reply_is_bounded(plan, openai_server, own, llm, sent):
    server = openai_server([CLEAN])
    plan(governor(budget={"allocations": {"llm": llm}}), model := server.model(**own))
    assert server.requests[0]["max_completion_tokens"] == sent
    assert model.max_tokens == own.get("max_tokens")


def test_repairs_are_paid_from_the_budget(plan):
    model = ScriptedModel([WRONG], repeat=True)
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
        plan(governor(budget={"allocations": {"llm": {"max_calls": 2}}}), model)
    assert len(model.requests) == 2


def test_a_run_that_is_out_of_steps_gives_no_plan(plan):
    with pytest.raises(RunStopped, match="MAX_ITERATIONS_REACHED"):
        plan(governor(execution={"max_steps": 1}), ScriptedModel([WRONG, CLEAN]))


def test_the_protocols_limits_are_told_and_checked_unless_in_shadow(plan):
    limits = {"planning": {"max_steps": 2}, "unlisted_tools": "deny", "tools": {"fetch_*": {}}}
    model = ScriptedModel([CLEAN], repeat=True)
    with pytest.raises(PlanError, match="max_steps"):
        plan(governor(**limits), model)
    assert "At most 2 steps" in asked(model) and "convert(" not in asked(model)
    assert plan(governor(mode="shadow", **limits), model) == WRITTEN


def test_inside_a_run_the_plan_must_fit_what_is_left(plan):
    prices = {"scripted": {"input": 1, "output": 1}}
    gov = governor(
        budget={"total": 1, "prices": prices, "allocations": {"tool": {"convert": {"cost_per_call": 1}}}}
    )
    model = ScriptedModel([CLEAN], repeat=True)
    assert plan(gov, model) == WRITTEN
    with gov.run() as run, pytest.raises(PlanError, match=r"left of `budget\.total`"):
        plan(gov, model)
    assert len(run.report.steps) == 4


def test_planning_again_goes_on_from_what_has_finished(plan):
    def broken(sales: list):
        raise RuntimeError("out of order")

    gov, operations = governor(), [fetch_sales, broken, echo]
    first = graph(step("A", "fetch_sales", "{user_id}", "sales"), step("B", "broken", "sales", "report"))
    with pytest.raises(StepFailed) as failed:
        gov.execute(first, operations, INPUTS)
    model = ScriptedModel([graph(step("A", "echo", "sales", "report"))])
    dot = plan(gov, model, inputs=None, operations=operations, resume=failed.value.run_id)
    assert "(fetch_sales) finished, and gave sales: [number]" in asked(model)
    assert "Step B failed" in asked(model) and "out of order" in asked(model) and "{user_id}" in asked(model)
    assert gov.execute(dot, operations, INPUTS, resume=failed.value.run_id)["report"] == [10.0, 20.0]
    assert CALLS == {"fetch_sales": 1, "echo": 1}


def test_misuse_is_found_before_the_model_is_asked(plan):
    model = ScriptedModel([])
    for options in ({"request": " "}, {"inputs": "user_id"}):
        with pytest.raises(PlanError):
            plan(governor(), model, **options)
    for given, options in ((model, {"operations": []}), (object(), {}), (model, {"memory": {}})):
        with pytest.raises(ProtocolError):
            plan(governor(), given, **options)
