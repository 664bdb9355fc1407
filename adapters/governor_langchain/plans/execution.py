"""`gov.execute`: checks a plan, and runs what is left of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from typing import Any

from langgraph.store.base import BaseStore

from governor.adapter.calls import NOTHING
from governor.engine.engine import Engine
from governor.errors import PlanError, ProtocolError, StoreError
from governor.plan_format.model import Plan
from governor.plan_format.reader import read_plan
from governor.plan_format.references import Reference, Splice, references_in
from governor.plan_format.writer import write_plan
from governor.planning.execution.checkpoint import (
    Checkpoint,
    CheckpointEntry,
    CheckpointHeader,
    given_up,
    nothing_left,
)
from governor.planning.execution.progress import Progress, digest
from governor.planning.validation import CheckedStep, check
from governor.util.drivers import Driver
from governor.util.messages import did_you_mean, quoted
from governor.util.serialization import fix_surrogates, to_jsonable, to_payload
from governor.util.text_index import flatten_text
from governor_langchain.compat import private_api
from governor_langchain.plans.calls import Part
from governor_langchain.plans.catalog import Catalog, catalog
from governor_langchain.plans.keeping import names_in, namespace_in, recall, thaw
from governor_langchain.plans.lanes import Lanes
from governor_langchain.plans.sitting import Sitting
from governor_langchain.plans.steps import cue, take

MEMORY = ("memory",)
TURN = "$plan"
"""In what an invocation was given: the plan."""
_COMPLETED = "completed plan"
"""In a run's working record: the entries of a plan whose node may yet be run again."""


async def execute(*args: Any, **options: Any) -> dict[str, Any]:
    return (await carry_out(*args, **options))[1]


async def carry_out(
    engine: Engine,
    driver: Driver,
    dot: str,
    operations: Any,
    inputs: Mapping[str, Any] | None = None,
    *,
    memory: BaseStore | None = None,
    namespace: tuple[str, ...] = MEMORY,
    resume: str | None = None,
    answer: Any = None,
    rerun: Collection[str] = (),
) -> tuple[str, dict[str, Any]]:
    """The run's id, and the outputs."""
    if not isinstance(inputs, Mapping | None):
        raise ProtocolError(f"inputs must be a dict of values by name, not a {type(inputs).__name__}.")
    names_in(inputs or (), "inputs must be a dict of values by name, and each name must be text.")
    rerun = names_in(rerun or (), 'rerun must be a list of the ids of steps, such as ["B"].')
    namespace = namespace_in(memory, namespace)
    if resume is None and (answer is not None or rerun):
        raise ProtocolError("answer and rerun are for a plan that has begun. Name its run with resume.")
    plan, known = read_plan(dot), catalog(operations)
    remembered = await recall(memory, namespace, plan.memory_keys, driver)
    sitting = Sitting(engine, driver, known.tools)
    sitting.inputs = dict(inputs or {})
    execution = _Execution(sitting, plan, known, namespace, remembered, rerun)
    async with sitting.holding():
        await execution.take_up(resume)
        await execution.check()
        outputs = await execution.run(answer, memory)
    return sitting.run.id, outputs


class _Execution:
    checkpoint: Checkpoint
    progress: Progress
    steps: dict[str, CheckedStep]

    def __init__(
        self,
        sitting: Sitting,
        plan: Plan,
        known: Catalog,
        namespace: tuple[str, ...],
        remembered: dict[str, Any],
        rerun: Collection[str],
    ) -> None:
        self.sitting, self.plan, self.known = sitting, plan, known
        self.remembered, self.rerun = remembered, set(rerun)
        self.dot, self.namespace = fix_surrogates(write_plan(plan)), tuple(map(fix_surrogates, namespace))
        self.hashes = {fix_surrogates(name): to_payload(value).hash for name, value in sitting.inputs.items()}
        self.earlier: CheckpointHeader | None = None
        self.resumed: str | None = None
        self.may_recur = False
        self._entries: dict[str, CheckpointEntry] = {}

    # Before anything runs

    async def take_up(self, resume: str | None) -> None:
        """Find the checkpoint of an earlier go: the one asked for, or that of a node which is run again."""
        sitting, outer = self.sitting, self.sitting.outer
        if resume is not None:
            self.resumed, plans = await sitting.plans_of(resume)
            name = max(plans, key=lambda name: self._likeness(plans[name]))
            self.checkpoint = await sitting.hold(self.resumed, name)
            if self.checkpoint.header is None:
                raise nothing_left(self.resumed)
            self._entries = self.checkpoint.entries
        elif outer is not None and outer.resumable and outer.run.rulebook.enforces:
            key = outer.key_for(
                private_api.Task(private_api.ambient_config()).place, f"plan {digest(self.dot)}"
            )
            self.checkpoint, self.may_recur = (
                await sitting.hold(outer.run.id, digest(outer.run.id, key)),
                True,
            )
            completed = map(
                CheckpointEntry.model_validate, outer.run.memory.get(_COMPLETED, self.checkpoint.name, ())
            )
            # A retry may well be for a better result.
            retried = sitting.parent and any(
                each.count > 1 for each in (sitting.parent, *sitting.parent.ancestors)
            )
            kept = {each.mark: each for each in completed if not (retried and each.idempotent)}
            self._entries = kept | self.checkpoint.entries
        else:
            return
        self.earlier = self.checkpoint.header
        if self.earlier is not None and self.earlier.undone_in is not None:
            raise given_up(self.checkpoint.run_id)

    def _likeness(self, other: CheckpointHeader) -> tuple[bool, bool]:
        """A run may have left one plan unfinished for each of several customers."""
        return (other.inputs, other.namespace) == (self.hashes, self.namespace), other.dot == self.dot

    async def check(self) -> None:
        sitting, plan, signatures = self.sitting, self.plan, self.known.signatures
        self.progress = progress = Progress(self._entries, {step.output for step in plan.steps}, thaw)
        given: dict[str, Any] = {"inputs": sitting.inputs, "memory": self.remembered}
        # The same plan has passed the protocol's limits, and the step path goes on enforcing them.
        limits = {} if self.earlier and self.earlier.dot == self.dot else await sitting.limits(self.resumed)
        first = {} if self._entries else limits  # What has finished costs nothing, and is not known yet.
        steps = check(plan, signatures, produced=progress.outputs, **given, **first).steps
        self.steps = {step.id: step for step in steps}
        progress.follow(steps, self.hashes, self.earlier.versions if self.earlier else ())
        if limits and not first:
            finished = {self.steps[each].key for each in progress.finished}
            check(plan, signatures, produced=progress.outputs, finished=finished, **given, **limits)
        for name in sorted(self.rerun - self.steps.keys()):
            raise PlanError(f"rerun names {quoted(name)}, which is no step. {did_you_mean(name, self.steps)}")
        left = {step.operation for step in steps if step.id not in progress.finished}
        sitting.refuse_what_cannot_work(sitting.tools[name] for name in sorted(left))

    # Running

    async def run(self, answer: Any, memory: BaseStore | None) -> dict[str, Any]:
        sitting = self.sitting
        told = {"inputs": sitting.inputs, "memory": self.remembered}
        turn = {TURN: self.dot, "resumes": self.resumed is not None, "rerun": sorted(self.rerun), **told}
        await sitting.open(self.resumed, answer, turn)
        run_id = self.resumed or sitting.run.id
        if sitting.outer is None and sitting.run.rulebook.grounds:
            sitting.invocation.hear("user", flatten_text(to_jsonable(told)))
        try:
            await self._begin()
            await self._run_steps(memory)
            error = await self._end(run_id)
        except BaseException as caught:
            error = caught
        (await sitting.close(error, run_id, self._outputs())).unwrap()
        return self._outputs()

    async def _begin(self) -> None:
        sitting, run, earlier = self.sitting, self.sitting.run, self.earlier
        if self.resumed is None and not self.may_recur:
            self.checkpoint = await sitting.hold(run.id, os.urandom(8).hex())
        self._after = sitting.parent.last_child if sitting.parent else run.lineage.last
        if earlier is not None and earlier.dot == self.dot and self.checkpoint.run_id == run.id:
            self._after = earlier.after if earlier.after in run.steps else None
        if self._entries.keys() - self.checkpoint.entries.keys():
            await sitting.blocking(self.checkpoint.put, self._entries.values())
        versions = {*(earlier.versions if earlier else ()), tuple(self.progress.marks.values())}
        self._header = CheckpointHeader(
            dot=self.dot,
            inputs=self.hashes,
            namespace=self.namespace,
            versions=tuple(versions),
            after=self._after,
        )
        await sitting.blocking(self.checkpoint.describe, self._header)
        sitting.join(self.checkpoint)
        if earlier is None and sitting.link.store.blocking:
            # If the process dies in its first steps, `governor runs` must still have the id to resume by.
            await sitting.blocking(sitting.engine.recorder.records.flush)

    async def _run_steps(self, memory: BaseStore | None) -> None:
        sitting, needs = self.sitting, {step.id: step.needs for step in self.steps.values()}
        used = {step.operation for step in self.steps.values()}
        by_operation = {name: sitting.gate_for(sitting.tools[name]) for name in used}
        gates = {id: gate for id, step in self.steps.items() if (gate := by_operation[step.operation])}
        if (rehearsal := sitting.run.rehearsal) is not None:
            # Which steps had begun when one failed was a matter of timing, so those of the recording go first.
            made = {(step.call_id or "").rpartition("-")[0] for step in rehearsal.recorded.steps}

            async def as_recorded(id: str) -> bool:
                return cue(id, self.progress.marks[id]) in made and await self._take(id)

            await sitting.run_steps(Lanes(needs, gates, as_recorded, sitting.driver), memory)

        async def unless_over(id: str) -> bool:
            return not sitting.is_over and await self._take(id)

        await sitting.run_steps(Lanes(needs, gates, unless_over, sitting.driver), memory)

    async def _take(self, id: str) -> bool:
        sitting, progress, step = self.sitting, self.progress, self.steps[id]
        if id in progress.finished:
            return True
        part = self._part(step)
        call = None if part.problem else progress.call(step, part.args)
        named = {
            "mark": progress.marks[id],
            "step": fix_surrogates(id),
            "key": step.key,
            "output": step.output,
        }
        if (earlier := progress.earlier(step, call)) is not None:
            value = progress.value_of(step, earlier) if earlier.finished else NOTHING
            if value is NOTHING and not (earlier.idempotent or id in self.rerun):
                sitting.fail(id, earlier.by, _not_again(id, earlier))
                return False
            if earlier.mark != progress.marks[id]:
                await sitting.save(self.checkpoint, earlier.model_copy(update=named), without=earlier)
            if value is not NOTHING:
                progress.finish(step, self.checkpoint.entries[progress.marks[id]], value)
                return True
        entry = CheckpointEntry(operation=step.operation, call=call, **named)  # type: ignore[arg-type]
        if taken := await take(sitting, self.checkpoint, entry, sitting.tools[step.operation], part):
            progress.finish(step, *taken)
        return taken is not None

    def _part(self, step: CheckedStep) -> Part:
        sitting, progress = self.sitting, self.progress
        fed = {name: sitting.id_of(progress.givers[name]) for name in step.reads}
        led = [each for need in step.needs for each in sitting.id_of(progress.finished[need])]
        part = Part(data=[each for ids in fed.values() for each in ids], role=progress.role(step))
        part.control = led if step.needs or self._after is None else [self._after]
        part.origins = {name: _origins(written, fed) for name, written in step.template.items()}
        try:
            part.args = step.arguments(progress.outputs, sitting.inputs, self.remembered)
        except PlanError as error:
            part.problem = str(error)
        return part

    # Afterwards

    async def _end(self, run_id: str) -> BaseException | None:
        sitting, checkpoint, stop = self.sitting, self.checkpoint, self.sitting.run.stop
        if len(self.progress.finished) == len(self.steps) and (stop is None or stop.finish):
            if self.may_recur:
                entries = [each.model_dump(exclude_defaults=True) for each in checkpoint.entries.values()]
                sitting.run.memory.set(_COMPLETED, checkpoint.name, entries)
                await sitting.invocation.save(sitting.driver)
            await sitting.discard(checkpoint)
            return None
        failed, failure, _ = next(iter(sitting.failures), (None, stop and stop.failure, None))
        header = self._header.model_copy(
            update={"failed": failed and fix_surrogates(failed), "failure": failure}
        )
        with contextlib.suppress(StoreError):
            await sitting.blocking(checkpoint.describe, header)
        return sitting.trouble(run_id, self._outputs())

    def _outputs(self) -> dict[str, Any]:
        """Those of earlier plans, then this one's in its order, whichever finished first."""
        outputs = dict(self.progress.outputs)
        own = {name: outputs.pop(name) for step in self.plan.steps if (name := step.output or "") in outputs}
        return outputs | own


def _origins(written: Any, fed: Mapping[str, list[str]]) -> tuple[str, ...]:
    found = [
        source
        for each in references_in(written)
        for source in (fed[each.name] or ["earlier"] if each.source == "output" else [str(each.source)])
    ]
    return tuple(dict.fromkeys([*found, *(["plan"] if _has_literal(written) else [])]))


def _has_literal(written: Any) -> bool:
    if isinstance(written, Splice | dict):
        written = list(written.values() if isinstance(written, dict) else written.parts)
    if isinstance(written, list) and written:
        return any(map(_has_literal, written))
    return not isinstance(written, Reference)


def _not_again(step: str, earlier: CheckpointEntry) -> str:
    fate = "but its result could not be kept or read" if earlier.finished else "and its outcome is unknown"
    return (
        f"{earlier.operation} has already run as {earlier.by}, {fate}. It was not run again. "
        f"If that is safe, resume with rerun=[{step!r}] or --rerun {step}. "
        "If not, resume with a plan that does without it."
    )
