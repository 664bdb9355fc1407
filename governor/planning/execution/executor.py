"""`gov.execute`: checks a plan, and runs the steps that have not finished yet."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from governor.adapter import NOTHING, Driver
from governor.engine import taint
from governor.engine.runtime import EngineRuntime
from governor.errors import PlanError, ProtocolError, StoreError
from governor.plan_format.binding import Signature
from governor.plan_format.model import Plan
from governor.plan_format.reader import read_plan
from governor.plan_format.references import InterpolatedString, Reference, references_in
from governor.plan_format.writer import write_plan
from governor.planning.catalog import catalog
from governor.planning.execution.call import StepInput
from governor.planning.execution.checkpoint import (
    CheckpointEntry,
    CheckpointHeader,
    abandoned_error,
    no_plan_error,
)
from governor.planning.execution.progress import PlanProgress, digest
from governor.planning.execution.scheduler import Scheduler
from governor.planning.execution.session import PlanSession
from governor.planning.execution.step import call_id_prefix, run_step
from governor.planning.requested_values import ground_requested, load_requested
from governor.planning.validation import CheckedStep, validate_plan
from governor.util.error_text import did_you_mean, quoted
from governor.util.serialization import fix_surrogates, to_jsonable, to_payload

DEFAULT_NAMESPACE = ("memory",)
PLAN_KEY = "$plan"
"""Holds the plan in an invocation's recorded input."""


class PlanResult(NamedTuple):
    run_id: str
    outputs: dict[str, Any]


async def execute(
    runtime: EngineRuntime,
    driver: Driver,
    dot: str,
    operations: Any,
    inputs: Mapping[str, Any] | None = None,
    memory: Any = None,
    namespace: tuple[str, ...] = DEFAULT_NAMESPACE,
    resume: str | None = None,
    answer: Any = None,
    rerun: Collection[str] = (),
) -> PlanResult:
    if not isinstance(inputs, Mapping | None):
        raise ProtocolError(f"inputs must be a dict of values by name, not a {type(inputs).__name__}.")
    _as_names(inputs or (), "inputs must be a dict of values by name, and each name must be text.")
    rerun = _as_names(rerun or (), 'rerun must be a list of the ids of steps, such as ["B"].')
    namespace = _as_names(namespace, 'namespace must be a tuple of names, such as ("users", "42").')
    if resume is None and (answer is not None or rerun):
        raise ProtocolError("answer and rerun are for a plan that has begun. Name its run with resume.")
    plan, known = read_plan(dot), catalog(operations)
    session = PlanSession(runtime, driver, known.tools)
    session.inputs = dict(inputs or {})
    remembered = await session.host.read_memory(memory, namespace, plan.memory_keys, driver)
    execution = PlanExecution(session, plan, known.signatures, namespace, remembered, set(rerun))
    async with session.releasing_locks():
        await execution.load_checkpoint(resume)
        await execution.check()
        outputs = await execution.run(answer, memory)
    return PlanResult(session.run.id, outputs)


@dataclass
class PlanExecution:
    session: PlanSession
    plan: Plan
    signatures: dict[str, Signature]
    namespace: tuple[str, ...]
    remembered: dict[str, Any]
    rerun: set[str]

    def __post_init__(self) -> None:
        self.dot, inputs = fix_surrogates(write_plan(self.plan)), self.session.inputs
        self.namespace = tuple(map(fix_surrogates, self.namespace))
        self.input_hashes = {fix_surrogates(name): to_payload(value).hash for name, value in inputs.items()}
        self.given: dict[str, Any] = {"inputs": inputs, "memory": self.remembered}
        self.earlier: CheckpointHeader | None = None
        self.resumed_run: str | None = None
        self.in_resumable_node = False
        self._entries: dict[str, CheckpointEntry] = {}

    # Before anything runs

    async def load_checkpoint(self, resume: str | None) -> None:
        """Find the checkpoint of an earlier execution: the one asked for, or that of a node which is run again."""
        session, outer = self.session, self.session.outer
        if resume is not None:
            self.resumed_run, plans = await session.unfinished_plans(resume)
            name = max(plans, key=lambda name: self._similarity(plans[name]))
            self.checkpoint = await session.lock_checkpoint(self.resumed_run, name)
            if self.checkpoint.header is None:
                raise no_plan_error(self.resumed_run)
            self._entries = self.checkpoint.entries
        elif outer is not None and outer.resumable and outer.run.protocol.enforces:
            key = outer.journal_key(session.namespace, f"plan {digest(self.dot)}")
            self.checkpoint = await session.lock_checkpoint(outer.run.id, digest(outer.run.id, key))
            self.in_resumable_node = True
            stored = outer.run.stored.completed_plans.get(self.checkpoint.name, ())
            completed = map(CheckpointEntry.model_validate, stored)
            # A retry may well be for a better result.
            enclosing = (session.parent, *session.parent.ancestors) if session.parent else ()
            retried = any(each.count > 1 for each in enclosing)
            kept = {each.mark: each for each in completed if not (retried and each.idempotent)}
            self._entries = kept | self.checkpoint.entries
        else:
            return
        self.earlier = self.checkpoint.header
        if self.earlier is not None and self.earlier.undone_in is not None:
            raise abandoned_error(self.checkpoint.run_id)

    def _similarity(self, other: CheckpointHeader) -> tuple[bool, bool]:
        """A run may have left one plan unfinished for each of several customers."""
        return (other.inputs, other.namespace) == (self.input_hashes, self.namespace), other.dot == self.dot

    async def check(self) -> None:
        session, plan = self.session, self.plan
        self.progress = progress = PlanProgress(self._entries, {step.output for step in plan.steps})
        given = {**self.given, "produced": progress.outputs}
        validate = functools.partial(validate_plan, plan, self.signatures, **given)
        # The same plan has passed the protocol's limits before, and the pipeline still enforces them.
        is_same_plan = self.earlier is not None and self.earlier.dot == self.dot
        limits = {} if is_same_plan else await session.limits(self.resumed_run)
        # Finished steps cost nothing, and which they are is known only after a first check.
        steps = validate(**({} if self._entries else limits)).steps
        self.steps = {step.id: step for step in steps}
        progress.match(steps, self.input_hashes, self.earlier.versions if self.earlier else ())
        if limits and self._entries:
            validate(finished={self.steps[each].key for each in progress.finished}, **limits)
        for name in sorted(self.rerun - self.steps.keys()):
            raise PlanError(f"rerun names {quoted(name)}, which is no step. {did_you_mean(name, self.steps)}")
        remaining = {step.operation for step in steps if step.id not in progress.finished}
        session.check_can_run(session.tools[name] for name in sorted(remaining))

    # Running

    async def run(self, answer: Any, memory: Any) -> dict[str, Any]:
        session = self.session
        recorded = {PLAN_KEY: self.dot, "resumes": self.resumed_run is not None, "rerun": sorted(self.rerun)}
        await session.open(self.resumed_run, answer, recorded | self.given)
        run_id = self.resumed_run or session.run.id
        if session.outer is None and session.run.protocol.checks_grounding:
            session.invocation.add_user_input(to_jsonable(self.given))
            requested = await session.client.atry_call(
                session.driver, load_requested, session.client.store, self.dot
            )
            ground_requested(session.invocation, self.plan, requested)
        for entry in (*self.progress.finished.values(), *self.progress.producers.values()):
            if session.run.protocol.policy("tool", entry.operation).untrusted:
                taint.add_finished_step(session.invocation, entry.operation, entry.run, entry.by)
        try:
            await self._write_header()
            await self._run_steps(memory)
            error = await self._conclude(run_id)
        except BaseException as caught:
            error = caught
        (await session.close(error, run_id, self._outputs())).unwrap()
        return self._outputs()

    async def _write_header(self) -> None:
        session, run, earlier = self.session, self.session.run, self.earlier
        if self.resumed_run is None and not self.in_resumable_node:
            self.checkpoint = await session.lock_checkpoint(run.id, os.urandom(8).hex())
        after = session.parent.last_child if session.parent else run.lineage.last_step
        if earlier is not None and earlier.dot == self.dot and self.checkpoint.run_id == run.id:
            after = earlier.after if earlier.after in run.steps else None
        if self._entries.keys() - self.checkpoint.entries.keys():
            await session.blocking(self.checkpoint.put, self._entries.values())
        versions = {*(earlier.versions if earlier else ()), tuple(self.progress.marks.values())}
        self._header = CheckpointHeader(
            dot=self.dot,
            inputs=self.input_hashes,
            namespace=self.namespace,
            versions=tuple(versions),
            after=after,
            labels=session.run.labels,
        )
        await session.blocking(self.checkpoint.save_header, self._header)
        session.register(self.checkpoint)
        if earlier is None and session.client.store.blocking:
            # If the process dies in its first steps, `governor runs` must still have the id to resume by.
            await session.blocking(session.engine.recorder.flush_records)

    async def _run_steps(self, memory: Any) -> None:
        session, needs = self.session, {step.id: step.needs for step in self.steps.values()}
        operations = {step.operation for step in self.steps.values()}
        by_operation = {name: session.queue_for(session.tools[name]) for name in operations}
        queues = {id: queue for id, step in self.steps.items() if (queue := by_operation[step.operation])}
        if (sandbox := session.invocation.sandbox) is not None:
            # Which steps had started when one failed was a matter of timing, so those of a recording go first.
            expected = {call_id.rpartition("-")[0] for call_id in sandbox.expected_call_ids}

            async def run_if_expected(id: str) -> bool:
                return call_id_prefix(id, self.progress.marks[id]) in expected and await self._run_step(id)

            await session.run_steps(Scheduler(needs, queues, run_if_expected, session.driver), memory)

        async def run_unless_failed(id: str) -> bool:
            return not session.failures and session.run.stop is None and await self._run_step(id)

        await session.run_steps(Scheduler(needs, queues, run_unless_failed, session.driver), memory)

    async def _run_step(self, id: str) -> bool:
        session, progress, step = self.session, self.progress, self.steps[id]
        if id in progress.finished:
            return True
        given, mark = self._step_input(step), progress.marks[id]
        call = None if given.problem else progress.call_hash(step, given.args)
        named: Any = {"mark": mark, "step": fix_surrogates(id), "key": step.key, "output": step.output}
        if (earlier := progress.earlier_call(step, call)) is not None:
            value = progress.value_of(step, earlier) if earlier.finished else NOTHING
            if value is NOTHING and not (earlier.idempotent or id in self.rerun):
                session.fail(id, earlier.by, _already_ran_message(id, earlier))
                return False
            if earlier.mark != mark:
                await session.save(self.checkpoint, earlier.model_copy(update=named), without=earlier)
            if value is not NOTHING:
                progress.finish(step, self.checkpoint.entries[mark], value)
                return True
        entry = CheckpointEntry(operation=step.operation, call=call, **named)
        if finished := await run_step(session, self.checkpoint, entry, session.tools[step.operation], given):
            progress.finish(step, *finished)
        return finished is not None

    def _step_input(self, step: CheckedStep) -> StepInput:
        session, progress, after = self.session, self.progress, self._header.after
        producers = {name: session.edges_from(progress.producers[name]) for name in step.reads}
        needed = [each for need in step.needs for each in session.edges_from(progress.finished[need])]
        given = StepInput(
            data=[each for ids in producers.values() for each in ids],
            control=needed if step.needs or after is None else [after],
            origins={name: _origins(written, producers) for name, written in step.template.items()},
            role=progress.role(step),
        )
        try:
            given.args = step.arguments(progress.outputs, session.inputs, self.remembered)
        except PlanError as error:
            given.problem = str(error)
        return given

    # Afterwards

    async def _conclude(self, run_id: str) -> BaseException | None:
        session, checkpoint, stop = self.session, self.checkpoint, self.session.run.stop
        if len(self.progress.finished) == len(self.steps) and (stop is None or stop.finish):
            if self.in_resumable_node:
                entries = [each.model_dump(exclude_defaults=True) for each in checkpoint.entries.values()]
                session.run.stored.completed_plans[checkpoint.name] = entries
                if not await session.invocation.save(session.driver):
                    return (
                        None  # The checkpoint is then all that keeps a resume from running the steps again.
                    )
            await session.discard(checkpoint)
            return None
        failed, failure, _ = next(iter(session.failures), (None, stop and stop.failure, None))
        ending = {"failed": failed and fix_surrogates(failed), "failure": failure}
        if session.questions:
            checkpoint.keep_for(session.protocol.state_retention)
        with contextlib.suppress(StoreError):
            await session.blocking(checkpoint.save_header, self._header.model_copy(update=ending))
        return session.unfinished_error(run_id, self._outputs())

    def _outputs(self) -> dict[str, Any]:
        """Those of earlier plans, then this one's in its order, whichever finished first."""
        outputs = dict(self.progress.outputs)
        own = {name: outputs.pop(name) for step in self.plan.steps if (name := step.output or "") in outputs}
        return outputs | own


def _as_names(given: Any, error_message: str) -> tuple[str, ...]:
    """One name stands for a tuple of it."""
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ProtocolError(error_message)
    return names


def _origins(written: Any, producers: Mapping[str, list[str]]) -> tuple[str, ...]:
    found = [
        source
        for each in references_in(written)
        for source in (producers[each.name] or ["earlier"] if each.source == "output" else [str(each.source)])
    ]
    return tuple(dict.fromkeys([*found, *(["plan"] if _has_literal(written) else [])]))


def _has_literal(written: Any) -> bool:
    if isinstance(written, InterpolatedString | dict):
        written = list(written.values() if isinstance(written, dict) else written.parts)
    if isinstance(written, list) and written:
        return any(map(_has_literal, written))
    return not isinstance(written, Reference)


def _already_ran_message(step: str, earlier: CheckpointEntry) -> str:
    why = "but its result could not be kept or read" if earlier.finished else "and its outcome is unknown"
    return (
        f"{earlier.operation} has already run as {earlier.by}, {why}. It was not run again. "
        f"If that is safe, resume with rerun=[{step!r}] or --rerun {step}. "
        "If not, resume with a plan that does without it."
    )
