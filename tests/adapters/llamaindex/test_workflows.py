"""Workflows that an application writes itself."""

import asyncio
import json

import pytest
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import FunctionTool
from llama_index.core.tools.calling import acall_tool_with_selection
from workflows import Context, Workflow, step
from workflows.decorators import catch_error
from workflows.events import (
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StepFailedEvent,
    StopEvent,
)
from workflows.retry_policy import retry_policy, stop_after_attempt, wait_fixed

from governor import ProtocolError, RunStopped, StepFailed
from tests.adapters.llamaindex.parts import (
    APPROVAL,
    Articles,
    Shop,
    governor,
    openai,
    outline,
    questions,
    resume,
    save,
)
from tests.support.llamaindex import ScriptedLLM, call

YES = HumanResponseEvent(response="yes")
THREE_TRIES = retry_policy(wait=wait_fixed(0), stop=stop_after_attempt(3))


class Part(Event):
    number: int


class Squared(Event):
    number: int


class Squares(Workflow):
    """Fans out with `send_event`, and has a sync step and a free function as steps."""

    @step
    async def split(self, ctx: Context, ev: StartEvent) -> Part | None:
        for number in ev.numbers:
            ctx.send_event(Part(number=number))

    @step
    def square(self, ev: Part) -> Squared:
        return Squared(number=ev.number**2)


@step(workflow=Squares)
async def total(ctx: Context, ev: Squared) -> StopEvent | None:
    found = ctx.collect_events(ev, [Squared] * 2)
    return found and StopEvent(result=sum(each.number for each in found))


class Listed(Workflow):
    """The same, with lists."""

    @step
    async def split(self, ev: StartEvent) -> list[Part]:
        return [Part(number=number) for number in ev.numbers]

    @step
    async def square(self, ev: Part) -> Squared:
        return Squared(number=ev.number**2)

    @step
    async def total(self, events: list[Squared]) -> StopEvent:
        return StopEvent(result=sum(each.number for each in events))


class Loop(Workflow):
    """A hand-written agent. LlamaIndex's helper catches whatever a tool raises."""

    def __init__(self, llm, functions):
        super().__init__()
        self.llm, self.tools = llm, [FunctionTool.from_defaults(each) for each in functions]

    @step
    async def ask(self, ctx: Context, ev: StartEvent) -> Part:
        reply = await self.llm.achat_with_tools(self.tools, ev.question)
        await ctx.store.set("calls", self.llm.get_tool_calls_from_response(reply))
        return Part(number=0)

    @step(retry_policy=THREE_TRIES)
    async def act(self, ctx: Context, ev: Part) -> StopEvent:
        outputs = [await acall_tool_with_selection(each, self.tools) for each in await ctx.store.get("calls")]
        reply = await self.llm.achat([ChatMessage(str(each)) for each in outputs])
        return StopEvent(result=reply.message.content)


both_ways = pytest.mark.parametrize("kind", [Squares, Listed])


@both_ways
async def test_a_step_is_downstream_of_those_whose_events_it_got(kind):
    gov = governor()
    assert await gov.wrap(kind()).run(numbers=[2, 3]) == await kind().run(numbers=[2, 3]) == 13

    (run,) = gov.runs()
    steps, last = {each.id: each for each in run.steps}, run.steps[-1]
    assert steps["square#1"].upstream == steps["square#2"].upstream == ("split#1",)
    assert (set(last.upstream), last.control, json.loads(last.output)) == (
        {"square#1", "square#2"},
        (),
        {"result": 13},
    )
    assert json.loads(steps["split#1"].input) == {"numbers": [2, 3]}


@both_ways
async def test_a_contract_judges_the_fields_of_an_event(kind):
    entry = {"spec": {"output": {"properties": {"number": {"maximum": 5}}}}}
    with pytest.raises(StepFailed, match="OUTPUT_INVALID"):
        await governor({"nodes": {"square": entry}}).wrap(kind()).run(numbers=[2, 3])

    entry["on_failure"] = [
        {"code": "OUTPUT_INVALID", "fallback_action": "use_value", "target": {"number": 0}}
    ]
    assert await governor({"nodes": {"square": entry}}).wrap(kind()).run(numbers=[2, 3]) == 4


@both_ways
@pytest.mark.parametrize("name", ["split", "square", "total"])
async def test_finish_ends_a_workflow_at_any_step(kind, name):
    protocol = {
        "nodes": {name: {"constraints": {"requires": "false"}}},
        "failure_states": {"definitions": [{"code": "INPUT_INVALID", "action": "finish"}]},
    }
    assert name in await governor(protocol).wrap(kind()).run(numbers=[2, 3])


@both_ways
async def test_a_step_can_need_an_approval(kind):
    gov = governor({"nodes": {"square": {"constraints": {"approval": True}}}})
    asked = await questions(handler := (workflow := gov.wrap(kind())).run(numbers=[2, 3]), 2)
    answers = [HumanResponseEvent(id=each.id, response="yes") for each in asked]

    assert await resume(workflow, await save(handler), *answers) == 13


async def test_a_refusal_answers_the_call_that_a_hand_written_agent_makes_for_its_model():
    gov, llm = (
        governor({"tools": {"pay": {"constraints": {"requires": "false"}}}}),
        ScriptedLLM(call("pay", amount=5), "No."),
    )
    await gov.wrap(Loop(llm, Shop().tools)).run(question="Pay.")

    assert json.loads(llm.requests[-1]["messages"][0].content)["code"] == "TOOL_CALL_INVALID"
    assert outline(gov) == [("scripted", "ok"), ("pay", "refused"), ("scripted", "ok")]


async def test_neither_a_pause_nor_a_retry_of_a_step_repeats_its_tool_calls():
    llm = ScriptedLLM([call("look", order=7), call("pay", amount=5)], ConnectionError(), "Done.")
    await questions(
        handler := governor(APPROVAL).wrap(Loop(llm, (shop := Shop()).tools)).run(question="Pay.")
    )
    handler.ctx.send_event(YES)

    assert (await handler, shop.calls) == ("Done.", [("look", 7), ("pay", 5)])


async def test_a_stop_is_not_retried_or_given_to_an_error_handler():
    class Forgiving(Loop):
        @catch_error
        async def forgive(self, ev: StepFailedEvent) -> StopEvent:
            return StopEvent(result="Never mind.")

    gov = governor({"budget": {"allocations": {"llm": {"max_calls": 1}}}})
    with pytest.raises(RunStopped):
        await gov.wrap(Forgiving(ScriptedLLM(call("look", order=7)), Shop().tools)).run(question="Go.")

    assert [each.name for each in gov.report("last").steps if each.kind == "node"] == ["ask", "act"]


class Interview(Workflow):
    @step
    async def ask(self, ev: StartEvent) -> InputRequiredEvent:
        await Articles().aretrieve("lamps")
        return InputRequiredEvent(prefix="How much?")

    @step
    async def pay(self, ev: HumanResponseEvent) -> StopEvent:
        return StopEvent(result=(await self.tool.acall(amount=ev.response)).content)


async def test_the_applications_own_question_keeps_the_run_and_grounds_its_answer():
    gov = governor({"tools": {"pay": {"constraints": {"grounded": ["amount"], "approval": True}}}})
    (bare := Interview()).tool = FunctionTool.from_defaults((shop := Shop()).pay)
    await questions(handler := (workflow := gov.wrap(bare)).run())
    assert gov.report("last").status == "waiting"
    (question,) = await questions(
        handler := resume(workflow, await save(handler), HumanResponseEvent(response=40))
    )
    handler.ctx.send_event(HumanResponseEvent(id=question.id, response="yes"))

    assert (await handler, shop.calls, len(gov.runs())) == ("paid", [("pay", 40)], 1)
    assert outline(gov) == [("Articles", "ok"), ("pay", "interrupted"), ("pay", "ok")]


async def test_a_step_that_is_called_as_a_method_is_a_plain_call():
    class Direct(Squares):
        @step
        async def split(self, ev: StartEvent) -> Part:
            return Part(number=self.square(Part(number=2)).number)

        @step
        async def end(self, ev: Squared) -> StopEvent:
            return StopEvent(result=ev.number)

    assert await (gov := governor()).wrap(Direct()).run() == 16
    assert [each.name for each in gov.report("last").steps] == ["split", "square", "end"]


async def test_a_task_that_a_step_leaves_behind_does_not_keep_the_run_open():
    class Leaves(Workflow):
        @step
        async def start(self, ev: StartEvent) -> StopEvent:
            async def later():
                await ev.go.wait()
                return await Articles().aretrieve("lamps")

            return StopEvent(result=[asyncio.create_task(later())])

    (task,) = await (gov := governor()).wrap(Leaves()).run(go=(go := asyncio.Event()))
    go.set()

    assert (len(await task), {run.status for run in gov.runs()}) == (1, {"completed"})


def test_a_second_governor_is_refused():
    with pytest.raises(ProtocolError, match="Another Governor"):
        governor().wrap(governor().wrap(Squares()))


async def test_a_stream_that_a_workflow_returns_is_charged_to_its_run(provider):
    class Streams(Workflow):
        @step
        async def start(self, ev: StartEvent) -> StopEvent:
            return StopEvent(result=await openai(provider).astream_complete("Hello."))

    gov = governor({"budget": {"total": 1}})
    chunks = [each async for each in await gov.wrap(Streams()).run()]

    assert len(chunks) > 1 and provider.usd > 0
    assert [(run.status, run.spent.usd) for run in gov.runs()] == [("completed", provider.usd)]
