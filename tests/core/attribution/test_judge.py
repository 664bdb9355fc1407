import json

import pytest

from governor import Governor, GovernorError
from governor.attribution.llm_judge import MAX_CHARACTERS
from governor.testing import call
from tests.core.attribution.parts import converse, find_order
from tests.support.openai_server import Reply

VERDICT = json.dumps({"step": "scripted#2", "reason": "The total was 1234.5, not 12."})


def misread(capture="preview"):
    gov = Governor({"telemetry": {"capture": capture}}, store="sqlite:///governor.db")
    converse(
        gov, [call("find_order", name="Ada"), "You owe 12."], [find_order], "I am Ada. password: hunter2"
    )
    return gov


@pytest.mark.parametrize("answer", [VERDICT, f"Let me see {{...}}.\n```json\n{VERDICT}\n```"])
def test_a_judge_reads_the_redacted_steps_and_gives_an_opinion_but_no_suspect(answer, openai_server):
    server = openai_server([answer])
    diagnosis = misread("full").why("last", judge=server.model())
    opinion = diagnosis.opinion
    assert (opinion.model, opinion.step.id, opinion.reason) == ("gpt-4o", *json.loads(VERDICT).values())
    assert diagnosis.suspects == ()
    shown = server.requests[0]["messages"][1]["content"]
    assert [json.loads(line)["id"] for line in shown.splitlines()] == [
        "scripted#1",
        "find_order#1",
        "scripted#2",
    ]
    assert "1234.5" in shown and "hunter2" not in shown


@pytest.mark.parametrize(
    ("answer", "note"),
    [
        ("The second step, I think.", "could not be read"),
        ("", "could not be read"),
        ('{"step": "scripted#2", "reason": "cut sh', "could not be read"),
        ('{"step": "search#7", "reason": "x"}', "'search#7', which is not a step"),
        ('{"step": ["scripted#1"]}', "which is not a step"),
        (VERDICT, "'scripted#2', which is not a step that it was shown"),
    ],
)
def test_an_unusable_answer_is_reported_and_ignored(answer, note, openai_server):
    diagnosis = misread().why("last", "find_order", judge=openai_server([answer]).model())
    assert diagnosis.opinion is None
    assert note in diagnosis.notes[-1]


def test_a_judge_may_find_nothing(openai_server):
    model = openai_server(['{"step": null, "reason": "All is well."}']).model()
    assert misread().why("last", judge=model).opinion.step is None


def test_a_long_run_is_truncated_to_fit(openai_server):
    gov = Governor({"telemetry": {"capture": "full"}}, store="memory://")
    echo = gov.node(lambda text: text, name="echo")
    with gov.run():
        for at in range(200):
            echo(f"{at} " * 500)
    server = openai_server(['{"step": "echo#200", "reason": "x"}'])
    assert "gpt-4o saw 120 steps; 80 were left out." in gov.why("last", judge=server.model()).notes
    assert len(server.requests[0]["messages"][1]["content"]) < 1.5 * MAX_CHARACTERS


def test_a_judge_that_fails_or_has_nothing_to_read_is_a_clear_error(openai_server):
    model = openai_server([Reply("No such key.", status=401)]).model()
    with pytest.raises(GovernorError, match=r"gpt-4o could not be asked: .*No such key"):
        misread().why("last", judge=model)
    with pytest.raises(GovernorError, match=r"Set telemetry\.capture"):
        misread("none").why("last", judge=model)


def test_the_command_takes_a_model_by_name_and_marks_its_opinion(cli, openai_server, monkeypatch):
    misread()
    monkeypatch.setenv("OPENAI_API_BASE", openai_server([VERDICT]).url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    result = cli("why", "last", "--store", "sqlite:///governor.db", "--judge", "openai:gpt-4o")
    assert result.code == 0
    assert "Opinion of openai:gpt-4o, not evidence: scripted#2\n   The total was" in result.out
    unknown = cli("why", "last", "--store", "sqlite:///governor.db", "--judge", "nobody")
    assert (unknown.code, "PROVIDER:MODEL" in unknown.err) == (2, True)
