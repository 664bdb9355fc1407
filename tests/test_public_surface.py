"""What is listed here has been promised. Add to it, and never change or remove a line."""

import inspect

import governor
import governor.operations
import governor.testing
from governor.cli import COMMANDS

METHODS = {
    "__init__": "protocol watch store tracer_provider meter_provider labels clock",
    "wrap": "target",
    "node": "function name input output",
    "tool": "function input output idempotent",
    "middleware": "",
    "agent": "model tools options",
    "run": "id labels",
    "check_tools": "tools probes every timeout",
    "acheck_tools": "tools probes every timeout",
    "from_store": "task store tracer_provider meter_provider labels clock",
    "amendment_tool": "",
    "planner": "model operations",
    "execute": "dot operations inputs memory namespace resume answer rerun",
    "aexecute": "dot operations inputs memory namespace resume answer rerun",
    "abandon": "run_id operations answer",
    "aabandon": "run_id operations answer",
    "runs": "limit",
    "report": "run_id",
    "why": "run_id step judge",
    "replay": "run_id app set live",
    "close": "",
}
FIELDS = {
    "Diagnosis": "suspects path notes opinion",
    "Failure": "code level message step action shadow",
    "Replay": "run_id output error stopped steps changes live redacted",
    "RunReport": (
        "id task status state states labels thread protocol_hash started_at ended_at spent "
        "step_count failure_counts stopped_by trace_id span_id steps failures"
    ),
    "Step": (
        "id name kind status number attempt parent upstream control call_id provider model "
        "input_hash output_hash input_size output_size input output started_at ended_at "
        "duration_ms cpu_ms cpu_percent memory_bytes cost failures marks deviations baseline_runs"
        " origins metered trace_id span_id"
    ),
    "Suspect": "step evidence",
    "ToolVerdict": "verdict reasons",
}
ERRORS = "GovernorError PlanError PlanFailed PlanPaused ProtocolError RunStopped StepFailed StoreError"


def test_the_exported_names():
    assert set(governor.__all__) == {"Governor", "Protocol", *ERRORS.split(), *FIELDS}
    assert set(governor.testing.__all__) == {"Delay", "FakeClock", "ScriptedModel", "call", "inject"}
    assert set(governor.operations.__all__) == {"AtomicOperation", "file_read", "http_get", "sql_query"}
    assert all(issubclass(getattr(governor, name), governor.GovernorError) for name in ERRORS.split())


def test_the_methods_of_governor():
    public = {
        name: getattr(each, "__func__", each)
        for name, each in vars(governor.Governor).items()
        if name == "__init__" or name[0] != "_"
    }
    assert {
        name: " ".join(list(inspect.signature(each).parameters)[1:]) for name, each in public.items()
    } == METHODS


def test_the_fields_of_records():
    for name, fields in FIELDS.items():
        model = getattr(governor, name)
        assert (set(model.model_fields), model.model_config["frozen"]) == (set(fields.split()), True), name


def test_the_commands():
    assert (
        " ".join(sorted(COMMANDS))
        == "approvals audit budget check demo export init plan protocol replay runs show stop suggest tools ui why"
    )
