"""Conversation files, as people save them."""

import json
import os
import threading
from pathlib import Path

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, convert_to_messages, messages_to_dict

from governor.cli import sources as cli_sources
from governor.errors import GovernorError
from governor.tuning.audit.passages import passages_in
from governor.tuning.history import json_files
from governor.tuning.history.model import UNKNOWN
from governor.tuning.history.sources import LabelFilter, from_files
from tests.core.cli.conftest import cli  # noqa: F401
from tests.core.tuning.chats import chat, exchange, order, refund, saved

CHAT = [{"role": "system", "content": "Be brief."}, *chat(order(1), refund(1), said="Où est A1 ?\u2028Merci")]
EXPECTED = [
    ("model", None, None),
    ("get_order", {"id": "A1"}, '{"id": "A1", "total": 11}'),
    ("model", None, None),
    ("refund", {"id": "A1", "amount": 5}, '{"status": "refunded", "ref": 1}'),
    ("model", None, None),
]


def texts_in(step):
    return [(each.role, each.content) for each in passages_in(step.args)]


def read(content, *args, **options):
    Path("chats.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(from_files([Path("chats.txt")], *args, **options))


def summarize_steps(run):
    return [(s.name, s.args, s.result) if s.kind == "tool" else ("model", None, None) for s in run.steps]


def lines(items):
    return "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in items)


def in_parts(message):
    return {**message, "content": message["content"] and [{"type": "text", "text": message["content"]}]}


def legacy(message):
    if calls := message.get("tool_calls"):
        return {"role": "assistant", "content": None, "function_call": calls[0]["function"]}
    return {"role": "function", "content": message["content"]} if message["role"] == "tool" else message


def responses(message):
    if calls := message.get("tool_calls"):
        return [
            {"type": "reasoning", "summary": []},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "id": "fc", "call_id": "c0", **calls[0]["function"]},
        ]
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": "c0", "output": message["content"]}]
    return [{**message, "content": [{"type": "input_text", "text": message["content"]}]}]


FORMS = {
    "openai": CHAT,
    "parts": list(map(in_parts, CHAT)),
    "sdk nulls": [{"function_call": None, "tool_calls": None, "refusal": None, **each} for each in CHAT],
    "function_call": list(map(legacy, CHAT)),
    "responses": [item for message in CHAT for item in responses(message)],
    "messages_to_dict": messages_to_dict(convert_to_messages(CHAT)),
    "dumpd": dumpd(convert_to_messages(CHAT)),
    "model_dump": [message.model_dump() for message in convert_to_messages(CHAT)],
    "pairs": [["system", "Be brief."], ["user", CHAT[1]["content"]], *CHAT[2:]],
}
LAYOUTS = {
    "one conversation": (json.dumps, 1),
    "indented": (lambda chat: json.dumps(chat, indent=2), 1),
    "a message a line": (lines, 1),
    "one record": (lambda chat: json.dumps({"messages": chat}, indent=1), 1),
    "a list of conversations": (lambda chat: json.dumps([chat, chat]), 2),
    "a list of records": (lambda chat: json.dumps([{"messages": chat, "role": "admin"}] * 2, indent=2), 2),
    "records under a key": (lambda chat: json.dumps({"count": 2, "data": [{"messages": chat}] * 2}), 2),
    "a conversation a line": (lambda chat: lines([chat, chat]), 2),
    "a record a line": (lambda chat: lines([{"messages": chat}] * 2), 2),
    "messages as JSON text": (lambda chat: lines([{"messages": json.dumps(chat)}] * 2), 2),
    "indented records in a row": (lambda chat: (json.dumps({"messages": chat}, indent=2) + "\n") * 2, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_layout_gives_the_same_steps(form, layout):
    write, conversations = LAYOUTS[layout]
    runs = read(write(FORMS[form]))
    assert list(map(summarize_steps, runs)) == [EXPECTED] * conversations
    assert texts_in(runs[0].steps[0]) == [("prompt", "Be brief."), ("user", CHAT[1]["content"])]
    assert texts_in(runs[0].steps[2]) == [("result", EXPECTED[1][2])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("layout", ["indented", "a record a line"])
def test_encodings_line_ends_and_blank_lines(encoding, layout):
    write, conversations = LAYOUTS[layout]
    text = ("\n" + write(CHAT).replace("\n", "\n \n")).replace("\n", "\r\n")
    runs = read(text.encode(encoding))
    assert list(map(summarize_steps, runs)) == [EXPECTED] * conversations
    assert texts_in(runs[0].steps[0]) == [("prompt", "Be brief."), ("user", CHAT[1]["content"])]


@pytest.mark.parametrize("write", [lines, json.dumps])
def test_a_log_of_messages_is_split_by_conversation_id(write):
    runs = read(write([{**message, "session_id": session} for session in "ab" for message in CHAT]))
    assert [(summarize_steps(run), run.labels) for run in runs] == [
        (EXPECTED, {"session_id": each}) for each in "ab"
    ]


def test_a_log_whose_conversations_are_mixed_is_not_misread():
    with pytest.raises(GovernorError, match=r"line 3: .*Sort"):
        read(lines({**message, "session_id": session} for message in CHAT for session in "ab"))


def test_answers_are_paired_by_id_within_a_reply_and_else_by_position():
    reply, first, second = exchange(order(1), order(2))
    same_ids = {**reply, "tool_calls": [{**call, "id": "c0"} for call in reply["tool_calls"]]}
    [run] = read(json.dumps([reply, second, first, same_ids, first, {**second, "tool_call_id": "c0"}]))
    calls = [step for step in run.steps if step.kind == "tool"]
    assert [(step.args["id"], json.loads(step.result)["id"]) for step in calls] == [
        ("A1", "A1"),
        ("A2", "A2"),
    ] * 2
    assert [step.id for step in calls] == [f"get_order#{number}" for number in (1, 2, 3, 4)]


def test_calls_that_are_saved_as_replies_in_a_row_get_their_own_answers():
    reply, *answers = exchange(order(1), refund(1))
    replies = [{**reply, "tool_calls": [call]} for call in reply["tool_calls"]]
    [run] = read(json.dumps([*replies, {"role": "assistant", "content": "One moment."}, *answers]))
    assert [step for step in summarize_steps(run) if step[0] != "model"] == EXPECTED[1::2]


def test_a_trimmed_history_may_begin_with_an_answer():
    assert summarize_steps(read(json.dumps([CHAT[0], *CHAT[3:]]))[0]) == EXPECTED[2:]


def test_calls_that_were_malformed_refused_failed_or_never_answered():
    refusal = {"status": "error", "code": "LOOP_DETECTED", "error_message": "Stop."}
    reply, *answers = exchange(order(1), ("a", {}, refusal), ("b", {}, "No such id"), order(2))
    reply["tool_calls"][0]["function"]["arguments"] = '{"id": '
    answers[2]["status"] = "error"
    [run] = read(json.dumps([reply, *answers[:3]]))
    assert [step.unmarked for step in run.steps[2:4]] == [True, False]
    assert [(step.status, step.error, step.result) for step in run.steps[1:]] == [
        ("refused", None, UNKNOWN),
        ("refused", None, UNKNOWN),
        ("failed", "EXECUTION_ERROR", "No such id"),
        ("cancelled", None, UNKNOWN),
    ]


def test_usage_and_model_are_read_where_they_were_saved():
    counts = {"input_tokens": 70, "output_tokens": 5, "total_tokens": 75}
    reply = AIMessage("Hi", usage_metadata=counts, response_metadata={"model_name": "gpt-4o"})
    [run] = read(json.dumps(messages_to_dict([reply, AIMessage("Bye")])))
    first, second = run.steps
    assert (first.name, first.usage.input, first.usage.output, second.usage) == ("gpt-4o", 70, 5, None)


def test_per_turn_makes_each_turn_a_run_on_one_thread():
    content = lines([chat(order(1)) + chat(refund(1)), chat()])
    assert [(run.id, run.thread) for run in read(content)] == [(f"chats.txt, line {n}", None) for n in (1, 2)]
    first, second, other = read(content, per_turn=True)
    assert (first.id, second.id) == ("chats.txt, line 1, turn 1", "chats.txt, line 1, turn 2")
    assert first.thread == second.thread != other.thread
    assert [step.id for step in second.steps] == ["model#1", "refund#1", "model#2"]


@pytest.mark.parametrize(
    ("condition", "kept"),
    [("reward=1", "a"), ("n >= 9", "ab"), ("n<10", "a"), ("ok=True", "b"), ("id!=a", "bc"), ("team=x", "c")],
)
def test_where_selects_records_by_their_fields(condition, kept):
    fields = [
        {"id": "a", "reward": 1.0, "n": 9},
        {"id": "b", "reward": 0, "n": 10, "ok": True},
        {"id": "c", "n": "n/a", "metadata": {"team": "x"}},
    ]
    content = lines({**each, "log": {"chat": CHAT}} for each in fields)
    assert (
        "".join(run.labels["id"] for run in read(content, "log.chat", where=[LabelFilter(condition)])) == kept
    )


GOOD = json.dumps({"messages": CHAT}) + "\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (GOOD + "\n" + GOOD[:50], r"line 3, column \d+: not JSON.*ends too soon"),
        (GOOD[:50] + "\n" + GOOD, r"line 1, column \d+: not JSON"),
        (GOOD + "{'messages': []}\n", r"line 2, column 2: not JSON.*json.dumps"),
        ('[\n{"messages": []},\n]', r"line [23], column \d+: not JSON.*Remove the comma"),
        ("```json\n[]\n```", r"line 1, column 1: not JSON.*code fence"),
        (GOOD + json.dumps({"traj": CHAT}), r"line 2: the record has no `messages`.*--messages-key traj$"),
        (json.dumps([{"messages": []}, {"a": {"b": CHAT}}]), r"item 2: .*--messages-key a\.b$"),
        (GOOD + '{"id": 1, "text": "hi"}', r"line 2: .*It has: id, text"),
        (GOOD + '{"messages": "hi"}', r"line 2: `messages` is not a list"),
        (GOOD + "7", r"line 2: 7 is not a conversation"),
        (GOOD + json.dumps([*CHAT, {"text": "hi"}]), r"line 2: message 8 is not a message"),
        (json.dumps([{"role": "bot", "content": ""}]), r"line 1: message 1 has the role 'bot'"),
        (json.dumps([{"role": "ai", "tool_calls": [{"id": "1"}]}]), r"line 1: message 1 .* no `name`"),
        (json.dumps([{"role": "ai", "tool_calls": 3}]), r"line 1: message 1 .* not a list"),
        ("[" * 100_000, r"line 1: .*nested too deeply"),
        ("[" * 50 + "]" * 50, r"item 1, .*no conversation"),
        ((GOOD * 40 + lines([CHAT])).encode("cp1252", "ignore"), r"line 41: not UTF-8"),
        (b"[\n" + b"{},\n" * 5000 + b'"\xe9"]', r"line 5002: not UTF-8"),
        (json.dumps([{"type": "function", "function": {"name": "a"}}]), r"item 1: .*It has: type, function"),
        (GOOD + json.dumps({"type": "assistant", "message": CHAT[2]}), r"line 2: .*It has: type, message"),
        (
            json.dumps([{"role": "assistant", "actions": [{}]}, CHAT[3]]),
            r"line 1: message 2 is a tool's answer",
        ),
        (json.dumps([*CHAT[:2], CHAT[3]]), r"line 1: message 3 is a tool's answer"),
    ],
    ids=range(22),
)
def test_a_bad_record_is_named_by_file_and_position(content, words):
    with pytest.raises(GovernorError, match=rf"^chats\.txt,? {words}"):
        read(content)


def test_a_file_past_the_limit_is_refused_before_any_is_read():
    with Path("big.jsonl").open("wb") as file:
        file.truncate(json_files.MAX_BYTES + 1)
    with pytest.raises(GovernorError, match=r"big\.jsonl is past the limit of 1 GB"):
        next(from_files([saved([CHAT]), Path("big.jsonl")]))


def test_json_lines_are_streamed():
    os.mkfifo("pipe")
    first_was_read = threading.Event()

    def write():
        with Path("pipe").open("w") as pipe:
            print(GOOD, file=pipe, flush=True)
            pipe.write(GOOD * first_was_read.wait(20))

    threading.Thread(target=write, daemon=True).start()
    runs = from_files([Path("pipe")])
    assert summarize_steps(next(runs)) == EXPECTED
    first_was_read.set()
    assert list(map(summarize_steps, runs)) == [EXPECTED]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["missing.json"], "missing.json cannot be read"),
        (["."], "is a folder. Name the files"),
        (["empty.json"], "no conversation with a reply in empty.json"),
        (["chats.jsonl", "--where", "rewrd=1"], "where rewrd=1. Check --where"),
        (["chats.jsonl", "--where", "reward"], "Write it like reward=1"),
        (["chats.jsonl", "--store", "memory://"], "not both"),
        (["--per-turn"], "splits the conversations in files"),
    ],
)
def test_bad_use_exits_with_2(cli, args, words):  # noqa: F811
    saved([CHAT])
    Path("empty.json").touch()
    code, out, err = cli("suggest", *args)
    assert (code, out, words in err) == (2, "", True), err


@pytest.mark.parametrize("layout", ["a list of records", "records under a key", "indented records in a row"])
def test_progress_moves_within_json_that_is_read_whole(cli, monkeypatch, layout):  # noqa: F811
    Path("chats.json").write_text(LAYOUTS[layout][0](CHAT))
    quiet = cli("suggest", "chats.json")
    monkeypatch.setattr(cli_sources, "PROGRESS_INTERVAL_SECONDS", 0)
    slow = cli("suggest", "chats.json")
    assert (quiet.err, slow.out) == ("", quiet.out)
    assert slow.err.splitlines()[:2] == ["Reading: 1 run, 50%", "Reading: 2 runs, 100%"]


def test_progress_on_a_pipe_has_no_percentage(cli, monkeypatch):  # noqa: F811
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=(GOOD * 2,), daemon=True).start()
    monkeypatch.setattr(cli_sources, "PROGRESS_INTERVAL_SECONDS", 0)
    assert cli("suggest", "pipe").err.splitlines() == ["Reading: 1 run", "Reading: 2 runs"]
