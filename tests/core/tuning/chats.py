"""Made-up conversations, as OpenAI messages."""

import json
from pathlib import Path

from governor.protocol import parse
from governor.tuning.audit.auditor import audit
from governor.tuning.audit.report import Summary
from governor.tuning.history.conversations import conversation_to_runs
from governor.tuning.suggest.suggester import suggest


def exchange(*calls):
    """One reply that makes the calls, each a (name, arguments, result), and their answers."""
    asked, answers = [], []
    for number, (name, args, result) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(args)}
        asked.append({"id": f"c{number}", "type": "function", "function": function})
        text = result if isinstance(result, str) else json.dumps(result)
        answers.append({"role": "tool", "tool_call_id": f"c{number}", "content": text})
    return [{"role": "assistant", "content": None, "tool_calls": asked}, *answers]


def chat(*calls, said="Where is my order?"):
    """A turn that makes the calls one after another."""
    middle = [message for call in calls for message in exchange(call)]
    return [{"role": "user", "content": said}, *middle, {"role": "assistant", "content": "Done."}]


def order(number, **more):
    return "get_order", {"id": f"A{number}"}, {"id": f"A{number}", "total": 10 + number, **more}


def refund(number, amount=5):
    return "refund", {"id": f"A{number}", "amount": amount}, {"status": "refunded", "ref": number}


def runs_of(chats, *, per_turn=False):
    for number, messages in enumerate(chats, 1):
        yield from conversation_to_runs(messages, f"chat {number}", "", {}, per_turn=per_turn)


def suggested(chats):
    """The suggestion's text, and the protocol that it loads as."""
    text = suggest(runs_of(chats)).text()
    return text, parse(text, name="suggested")


def summarise(protocol, recordings):
    summary = Summary()
    for run in audit(protocol, recordings):
        summary.add(run)
    return summary


def saved(records, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in records), encoding="utf-8")
    return Path(name)


def prose(text):
    """The comments as one line."""
    return " ".join(" ".join(line.partition("# ")[2] for line in text.splitlines()).split())
