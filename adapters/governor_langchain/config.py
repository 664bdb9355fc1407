"""What a config says about the invocation that it begins."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from governor.engine.engine import Engine
from governor.engine.invocation import Invocation, Opening
from governor.engine.labels import as_labels
from governor.engine.scope import SCOPES, Scope
from governor.errors import ProtocolError
from governor.util.serialization import fix_surrogates, to_jsonable
from governor.util.text_index import flatten_text
from governor_langchain.compat.private_api import Task
from governor_langchain.messages import said
from governor_langchain.replay.turns import GIVEN, keep_turn
from governor_langchain.state import fields_of
from governor_langchain.toolbox import direct_call

CONSUME = "consume resume"
ALONE = "alone"
"""In an invocation's notes: it is one tool or model call, whose input is no user's word."""


def opening_for(engine: Engine, config: RunnableConfig, title: tuple[str, str], **known: Any) -> Opening:
    conf = config.get("configurable") or {}
    labels = dict(SCOPES.get().get(engine, Scope()).labels) | as_labels(
        conf.get("governor_labels"), "governor_labels"
    )
    if engine.labels is not None:
        # The application's own function outranks what a client may have put in the config.
        labels |= as_labels(engine.labels(config), "The result of Governor(labels=...)")
    thread = conf.get("thread_id")
    opening = Opening(title, labels, None if thread is None else fix_surrogates(str(thread)), **known)
    opening.tools = functools.partial(direct_call, engine, opening.notes)
    return opening


def answers_in(resume: Any, task_note: dict[str, Any]) -> Callable[[Collection[str]], Mapping[str, Any]]:
    """Reads `Command(resume=...)`: answers by interrupt id, or the one answer to the one interrupt."""

    def answers(waiting: Collection[str]) -> Mapping[str, Any]:
        if resume is None:
            return {}
        if isinstance(resume, dict) and all(isinstance(key, str) and len(key) == 32 for key in resume):
            return resume
        if len(waiting) > 1:
            raise ProtocolError(
                f"{len(waiting)} questions wait, so one answer was not taken, and the run still waits. "
                "Resume with each answer under its interrupt's id: {interrupt.id: answer}."
            )
        task_note[CONSUME] = True
        return dict.fromkeys(waiting, resume)

    return answers


def first_step(invocation: Invocation, task: Task, *, is_async: bool) -> None:
    """What can only be done from inside a task."""
    notes = invocation.opening.notes
    if notes.setdefault("first", mark := object()) is not mark:
        return
    invocation.stepped = True
    keep_turn(invocation, task, is_async=is_async)
    memory = invocation.run.memory
    if notes.get(CONSUME):
        memory.set(CONSUME, "", task.superstep)
    # The checkpoint keeps the answer, and offers it again if this superstep is run again with no input.
    if notes.get(CONSUME) or (notes.get(GIVEN) is None and memory.get(CONSUME) == task.superstep):
        task.consume_resume()
    if (
        invocation.resumable
        and not invocation.opening.resuming
        and task
        and not task.graph
        and task.superstep <= 1
    ):
        invocation.forget_thread()
    for text in (
        _said_in(notes.get(GIVEN)) if invocation.run.rulebook.grounds and not notes.get(ALONE) else ()
    ):
        invocation.hear("user", text)


def _said_in(input: Any) -> Iterator[str]:
    """What the caller put into the graph counts as the user's word, but for replies that a model wrote."""
    given = input.update if isinstance(input, Command) else input
    for key, value in (fields_of(given) or {"": given}).items():
        if key == "messages":
            yield from (text for _, text in said(value if isinstance(value, list) else [value]))
        else:
            yield flatten_text(to_jsonable(value))
