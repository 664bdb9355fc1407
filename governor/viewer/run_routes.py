"""The JSON that the run page asks for. Nothing here writes to the store."""

import functools
import hashlib

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from governor.attribution.diagnosis import find_step
from governor.attribution.explain import explain
from governor.attribution.feedback import evidence_history
from governor.errors import GovernorError, StoreError
from governor.records import Diagnosis, RunReport, RunSummary
from governor.stores.base import Store
from governor.stores.lookup import find_run
from governor.viewer import run_data
from governor.viewer.comparison import comparison_data, good_runs
from governor.viewer.conversation import conversation

_CACHED_REPORTS = 2
"""A run and the good run, so that a click on a step reads neither again."""


class RunDataRoutes:
    """Each takes a run's `id`. With `against`, a good run, a diagnosis is that of `governor why --against`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached = functools.lru_cache(_CACHED_REPORTS)(lambda run_id, _: find_run(store, run_id)[0])

    def routes(self) -> list[Route]:
        return [
            Route("/data/run", self._overview),
            Route("/data/step", self._step),
            Route("/data/conversation", self._conversation),
            Route("/data/good-runs", self._good_runs),
        ]

    def _overview(self, request: Request) -> Response:
        """Responds with 204 if the client already has this `version`."""
        summary, against = self._summary(request), request.query_params.get("against", "")
        if request.query_params.get("version") == _version(summary, summary.step_count) + against:
            return Response(status_code=204)
        report = self._report(summary)
        good, problem = self._good_run(request, report)
        diagnosis = self._diagnose(report, None, good)
        return JSONResponse(
            {
                **run_data.run_overview(report, diagnosis),
                "comparison": good
                and diagnosis.comparison
                and comparison_data(diagnosis.comparison, report, good),
                "not_compared": problem,
                "version": _version(report, len(report.steps)) + against,
            }
        )

    def _step(self, request: Request) -> Response:
        report = self._report(self._summary(request))
        step = find_step(report, request.query_params.get("step", ""))
        diagnosis = self._diagnose(report, step.id, self._good_run(request, report)[0])
        return JSONResponse({**run_data.step_details(step), "diagnosis": run_data.diagnosis_data(diagnosis)})

    def _conversation(self, request: Request) -> Response:
        return JSONResponse(conversation(self._report(self._summary(request))))

    def _good_runs(self, request: Request) -> Response:
        return JSONResponse(good_runs(self._store, self._report(self._summary(request))))

    def _diagnose(self, report: RunReport, step: str | None, good: RunReport | None) -> Diagnosis:
        return explain(report, step, history=evidence_history(self._store, report), good=good)

    def _good_run(self, request: Request, report: RunReport) -> tuple[RunReport | None, str | None]:
        """The run to compare with, or why there is none. A link to one that has expired still shows this run."""
        if not (name := request.query_params.get("against")):
            return None, None
        try:
            summary = self._store.summary(name)
            good = find_run(self._store, name)[0] if summary is None else self._report(summary)
        except StoreError:
            raise
        except GovernorError as error:
            return None, str(error)
        if empty := next((each for each in (report, good) if not each.steps), None):
            return None, f"The run {empty.id} has no steps to compare."
        return good, None

    def _summary(self, request: Request) -> RunSummary:
        run_id = request.query_params.get("id", "")
        if (summary := self._store.summary(run_id)) is None:
            raise GovernorError(f"The run {run_id!r} is not in {self._store}. It may have expired.")
        return summary

    def _report(self, summary: RunSummary) -> RunReport:
        version = _version(summary, summary.step_count)
        report: RunReport = self._cached(summary.id, version)
        if len(report.steps) < summary.step_count:
            self._cached.cache_clear()  # The missing steps may be there next time.
        return report


def _version(run: RunSummary, steps: int) -> str:
    """A tag that changes with the run. It counts the steps, since a summary can be stored just before them."""
    summary = run.model_dump_json(include=set(RunSummary.model_fields))
    return f"{steps}-{hashlib.sha256(summary.encode()).hexdigest()[:16]}"
