"""A reply of calls becomes a plan that does what the calls say."""

import random

import pytest
from langchain_core.messages import AIMessage
from langgraph.store.memory import InMemoryStore

from governor import PlanError, StepFailed
from governor.plan_format.reader import read_plan
from governor.testing import ScriptedModel
from tests.core.planning.planning import NUMBER, TEXT, api, asked, governor, shop

LINES = 'order = get_order(id="A-1")\nmail = get_email(customer=order.customer)\nsent = send(to=mail.email, text="Hi")'


def planned(reply, operations=None, inputs=None, **options):
    gov = governor(planning={"max_repairs": 0})
    return gov.planner(ScriptedModel([reply]), operations or shop()).plan("Do it", inputs, **options)


def run(reply, operations=None, inputs=None, **options):
    operations = operations or shop()
    return governor().execute(planned(reply, operations, inputs, **options), operations, inputs, **options)


def test_the_arrows_follow_the_data():
    steps = read_plan(planned(f"{LINES}\nback = refund(amount=order.total)")).steps
    assert {step.id: step.after for step in steps} == {
        "order": (),
        "mail": ("order",),
        "sent": ("mail",),
        "back": ("order",),
    }
    assert run(LINES)["sent"] == {"to": "c@example.org", "text": "Hi"}


@pytest.mark.parametrize(
    "reply",
    [
        f"Here is the plan:\n```python\n{LINES}\n```\nIt calls send(to, text) last.",
        f"```\n{LINES}\n```\nIt prints:\n```\nHi\n```",
        f"Sure! Here's the plan:\n\n{LINES}\n\nThat's all.",
        f"<think>x = refund(amount=1)</think>\n{LINES}",
        "\ufeff" + LINES.replace("\n", "\r\n"),
        "\n".join(f"{n}. `{line}`" for n, line in enumerate(LINES.splitlines(), 1)),
        "\n".join(f"    {line}  # a step" for line in LINES.splitlines()),
        "The plan:\n" + LINES.replace("(to=", "(\n    to=").replace('"Hi")', '"Hi",\n)'),
        LINES.replace("\n", "; "),
        "Here's the plan:\n" + LINES.replace("order =", "order: dict =") + "\nIf you need more, say so.",
        f"It needs send(to, text).</think>\n{LINES}",
        LINES.replace("id=", "").replace("to=", "").replace("text=", ""),
        LINES.replace("= get", "= await get").replace("order =", "order: dict ="),
        LINES.replace("order.customer", 'order["customer"]').replace("mail.email", "mail"),
        "import shop\nwho = 'A-1'\n"
        + LINES.replace('"A-1"', "who")
        + "\nn = len(order.items) + 1\nprint(f'{n:3}')",
    ],
)
def test_replies_as_models_write_them(reply):
    assert planned(reply) == planned(LINES)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("order", shop()[0](id="")["data"]),
        ('order["Ship To"]', "Leeds"),
        ("order.items[-1].id", 2),
        ('[row["id"] for row in order.items]', [1, 2]),
        ('f"{order.total} for {name}, $5"', "40 for Ann, $5"),
        ('"To " + name + ": " + str(order.total)', "To Ann: 40"),
        ('f"{order.total}"', "40"),
        ('f"${order.total}[0]"', "$40[0]"),
        ('"$order ${name} $$ $"', "$order ${name} $$ $"),
        (r'"a \"b\" \\ \n é"', 'a "b" \\ \n é'),
        ('{"a": [order.tax, -1.5, True, null, false]}', {"a": [4, -1.5, True, None, False]}),
        ("'a </think> digraph G { b }'", "a </think> digraph G { b }"),
        ("{min: 1, 2: 3}", {"min": 1, "2": 3}),
        ("memory.home.city", "Oslo"),
        ('memory["old home"].city', "Bergen"),
    ],
)
def test_values(expression, value):
    memory = InMemoryStore()
    memory.put(("memory",), "home", {"city": "Oslo"})
    memory.put(("memory",), "old home", {"city": "Bergen"})
    reply = f'order = get_order(id="A-1")\nout = echo(value={expression})'
    assert run(reply, inputs={"name": "Ann"}, memory=memory)["out"] == {"value": value}


def test_a_number_goes_to_a_text_parameter_as_text():
    assert run('order = get_order("A-1")\nsent = send("a", order.total)')["sent"]["text"] == "40"


def test_none_leaves_out_a_parameter_that_takes_no_null():
    assert run("back = refund(amount=1, reason=None)")["back"] == {"amount": 1}


def test_nested_calls_and_reused_names_keep_their_order_of_evaluation():
    ran = []
    reply = "x = echo(n)\nn = echo(x.value)\nx = echo([x.value, echo(n).value])\nprint(echo(x))"
    run(reply, shop(ran), {"n": 1})
    assert [args["value"] for _, args in ran] == [
        1,
        1,
        {"value": 1},
        [1, {"value": 1}],
        {"value": [1, {"value": 1}]},
    ]


@pytest.mark.parametrize(
    "reply",
    [
        "[get_order(id='A'), refund(amount=get_order.total)]",
        "Here it is:\n[get_order(id='A'),\n refund(amount=get_order_1.total)]",
        "[get_order('A'), refund(get_order('A').total)]",
        "[refund(get_order('A').total), get_order('A')]",
        "[refund(get_order.total), get_order('A')]",
        "calls = [get_order('A'), refund(get_order('A').total)]",
        "[get_order('A'), refund(get_order().total)]",
    ],
)
def test_in_a_list_a_result_has_the_name_of_its_operation(reply):
    outputs = run(reply)
    assert outputs.keys() == {"get_order", "refund"} and outputs["refund"] == {"amount": 40}


def test_two_calls_of_one_operation_are_told_apart_by_number():
    outputs = run("[echo(1), echo(1), echo(2), refund(echo_3.value), send(str(echo_1.value), '')]")
    assert (outputs["refund"]["amount"], outputs["send"]["to"], len(outputs)) == (2, "1", 5)
    with pytest.raises(PlanError, match="`echo or echo_2`"):
        planned("[echo(1), echo(2), refund(echo.value)]")


def test_an_input_hides_the_result_of_an_operation_of_its_name():
    assert run("[echo(1), refund(echo)]", inputs={"echo": 3})["refund"] == {"amount": 3}


def test_a_call_can_wait_for_one_that_it_does_not_read():
    dot = planned('back = refund(1)\nsent = send("a", "b", wait_for=back)')
    assert read_plan(dot).steps[1].after == ("back",)
    assert governor().execute(dot, shop())["sent"] == {"to": "a", "text": "b"}


def test_a_graph_after_prose_is_still_a_plan():
    assert "refund" in planned(
        'Here\'s the plan (short): digraph G { A [label="refund", args="{amount}"] }'.replace(
            "{amount}", "{'amount': 1}"
        )
    )


def test_a_result_may_be_named_none():
    assert run("none = get_order('A')\nback = refund(none.total)")["back"] == {"amount": 40}


def test_a_name_with_a_dash_is_not_a_subtraction():
    operations = [*shop(), api("preview-refund", {"amount": NUMBER})]
    assert [step.operation for step in read_plan(planned("preview-refund(3)", operations)).steps] == [
        "preview-refund"
    ]


def test_a_keyword_as_a_parameter():
    reply = 'x = rate(from="in=1", to=\'from = "2"\')'
    assert run(reply, [api("rate", {"from": TEXT, "to": TEXT})])["x"] == {"from": "in=1", "to": 'from = "2"'}


def test_names_that_python_cannot_have():
    operations = [
        api("fx-rate", {"from": TEXT, "wait_for": NUMBER, "page-size": NUMBER}),
        api("fx_rate", {}),
        api("list", {}),
    ]
    model = ScriptedModel(
        ["a = fx_rate_2(from_=class_, wait_for_=1, page_size=2)\nb = fx_rate()\nc = list()"]
    )
    gov, inputs = governor(), {"class": "EUR"}
    outputs = gov.execute(gov.planner(model, operations).plan("Do it", inputs), operations, inputs)
    assert outputs == {"a": {"from": "EUR", "wait_for": 1, "page-size": 2}, "b": {}, "c": {}}
    assert "fx_rate_2(from_: string, wait_for_: number, page_size: number)" in asked(model)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ("I cannot do that.", "no calls"),
        ("if order.total > 5:\n    refund(1)", "no conditions"),
        ("Here:\nfor id in ids:\n    get_order(id)", "no conditions"),
        ("x = refund(1) if n else refund(2)", "no conditions"),
        ("x = n and refund(1)", "no conditions"),
        ("x = [refund(each) for each in n]", "no conditions"),
        ("```\nrefund(1)\n```\nor\n```\nrefund(2)\n```", "several places"),
        ("```\nrefund(1)\n```\nAnd then:\nx = refund(2)", "several places"),
        ("r = refund(3)\nSo the plan is:\nr = refund(3)", "several places"),
        ("echo(1)\nStep 2: r = refund(3)", "not a call"),
        ("echo(1)\nOtherwise: refund(3)", "not a call"),
        ("o = echo(1)\nr = o.refund(3)", "no operation `o.refund`"),
        ("The plan:\nif n: refund(3)", "no conditions"),
        ("The plan:\nif (n == '#1' and\n    n):\n    refund(3)", "no conditions"),
        ("If the total is over 100:\nrefund(3)", "no conditions"),
        ("<think>\nrefund(3)", "no calls"),
        ("a = 1\na += 4\nrefund(a)", "not a call"),
        ("d = {'a': 1}\ndel d['a']\necho(d)", "not a call"),
        ("a = echo(1)\necho(2, wait_for='a')", "earlier result"),
        pytest.param("echo(0x" + "f" * 5000 + ")", "too large", id="digits"),
        ("x = refund(amount=n * 2)", "cannot compute `n \\* 2`"),
        ("twice = n + n\nx = refund(twice)", "cannot compute `n \\+ n`"),
        ("x = echo(__import__('os').getcwd())", "cannot compute"),
        ("x = echo(f'{n:.2f}')", "cannot format"),
        ("x = echo(1e999)", "cannot compute"),
        ("x = echo({n: 1})", "keys of an object"),
        ("x = echo(*n)", "cannot compute"),
        ("x = echo(**n)", "cannot unpack"),
        ("x = echo(1, value=2)", "given twice"),
        ("x = echo(1, 2)", "no parameter `argument_2`"),
        ("x = echo(m)", "Nothing gives `m`"),
        ("x = echo(x)", "waits for itself"),
        ("a, b = get_order('A')", "not a call"),
        ("rows = []\nrows.append(1)\nx = echo(rows)", "not a call"),
        ("x = echo(1)\ny = refund(amount=)", "step y: This is not a call"),
        ("n = 5\nx = refund(n)", "`n` is an input"),
        pytest.param("x = echo(" + "[" * 5000 + "]" * 5000 + ")", "not a call", id="deep"),
        pytest.param("x = echo(" + "[" * 100 + "]" * 100 + ")", "64 levels", id="nested"),
        pytest.param("a = 1\n" + "a = [a, a]\n" * 99 + "echo(a)", "limit of 1 MB", id="doubling"),
        pytest.param("echo(1)\n" * 2001, "2,000 steps", id="long"),
    ],
)
def test_what_a_plan_cannot_do_is_rejected_and_never_left_out(reply, cause):
    with pytest.raises(PlanError, match=cause):
        planned(reply, inputs={"n": 1})


def test_a_reply_that_was_cut_off_is_no_plan():
    with pytest.raises(PlanError, match="cut off"):
        planned(AIMessage(LINES, response_metadata={"finish_reason": "length"}))


def test_any_reply_gives_a_plan_error_or_a_plan_that_can_be_executed():
    rng, accepted = random.Random(0), 0
    pieces = [
        *"()[]{}\"'=,.:$\\\n`#*-",
        "f",
        "order",
        "mail",
        "echo(",
        "None",
        "\ud800",
        "\0",
        "wait_for=",
        "del ",
    ]
    gov, operations = governor(planning={"max_repairs": 1}), shop()
    for _ in range(150):
        reply = LINES
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(reply))
            reply = reply[:at] + rng.choice(pieces) + reply[at + rng.randrange(3) :]
        try:
            dot = gov.planner(ScriptedModel([reply], repeat=True), operations).plan("Do it")
        except PlanError:
            continue
        accepted += bool(gov.execute(dot, operations))
    assert 0 < accepted < 150


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        ("[echo(refund.amount)]", [("echo", {"value": 5})]),
        ("[refund(5), echo(refund.amount)]", [("echo", {"value": 5})]),
        ("back = refund(amount=5)\nx = echo(back.amount)", [("echo", {"value": 5})]),
        ("[refund(6), echo(refund.amount)]", [("refund", {"amount": 6}), ("echo", {"value": 6})]),
    ],
)
def test_a_finished_step_that_is_written_again_does_not_run_again(reply, calls):
    ran, gov = [], governor()
    operations = [*shop(ran), api("broken", {}, {"n": NUMBER}, {"n": "none"})]
    planner = gov.planner(ScriptedModel(["[refund(5), broken(wait_for=refund)]", reply]), operations)
    with pytest.raises(StepFailed) as failed:
        gov.execute(planner.plan("Do it"), operations)
    gov.execute(planner.plan("Do it", resume=failed.value.run_id), operations, resume=failed.value.run_id)
    assert ran == [("refund", {"amount": 5}), *calls]
