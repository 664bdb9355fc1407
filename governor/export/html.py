"""The viewer's run page as one HTML file, with its data and each step's diagnosis inside it."""

import base64
import hashlib
import html
import json
from collections.abc import Hashable, Iterable, Mapping

from governor.attribution.diagnosis import diagnose
from governor.attribution.evidence import EvidenceKind
from governor.export import SIGNATURE, printable
from governor.records import RunReport, Step
from governor.viewer import RUN_SCRIPTS, RUN_STYLES, STATIC, run_data
from governor.viewer.conversation import conversation

MAX_FULLY_DIAGNOSED_STEPS = 2_500
"""Each diagnosis reads the whole run, so in a longer run only some steps get one."""

_Trie = dict[tuple[int, Hashable], int]
"""Maps (previous entry's number, item) to this entry's number. The paths along a chain share prefixes."""


def render(
    report: RunReport, selected: Step | None, weights: Mapping[EvidenceKind, float] | None = None
) -> str:
    """Return the page. It opens with the step `selected` highlighted. `weights` are as for `diagnose`."""
    trie: _Trie = {}
    details = {step.id: run_data.step_details(step) for step in report.steps}
    for step in _steps_to_diagnose(report, selected):
        parts = run_data.diagnosis_data(diagnose(report, step.id, weights))
        details[step.id]["diagnosis"] = {part: _add_list(trie, items) for part, items in parts.items()}
    data = {
        "run": run_data.run_overview(report, diagnose(report, None, weights)),
        "conversation": conversation(report),
        "details": list(details.items()),
        "lists": list(trie),
        "selected": selected and selected.id,
    }
    style, script = _read_static(RUN_STYLES), _read_static(RUN_SCRIPTS)
    allowed = f"script-src {_csp_hash(script)}; style-src {_csp_hash(style)}; img-src data:"
    policy = f"default-src 'none'; {allowed}; base-uri 'none'; form-action 'none'"
    title = html.escape(printable(f"{report.task} {report.id}"))
    data_json = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<!-- {SIGNATURE} -->
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} - Governor</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<header class="top"><span class="brand">Governor</span></header>
<main id="run"><noscript>This page needs JavaScript.</noscript></main>
<script type="application/json" id="data">{data_json}</script>
<script>{script}</script>
</body>
</html>
"""


def _add_list(trie: _Trie, items: Iterable[Hashable]) -> int:
    """Store a list, and return its id: the number of its last entry."""
    last = -1
    for item in items:
        last = trie.setdefault((last, item), len(trie))
    return last


def _steps_to_diagnose(report: RunReport, selected: Step | None) -> list[Step]:
    """In order of priority: the selected step, the last to end, then those with failures or deviations."""
    newest = sorted(report.steps, key=lambda step: step.ended_at, reverse=True)
    suspicious = [step for step in newest if step.failures or step.deviations]
    candidates = (selected, *newest[:10], *suspicious, *newest)
    by_priority = {step.id: step for step in candidates if step}
    return list(by_priority.values())[: max(MAX_FULLY_DIAGNOSED_STEPS**2 // max(len(newest), 1), 1)]


def _read_static(names: Iterable[str]) -> str:
    return "\n".join((STATIC / name).read_text(encoding="utf-8") for name in names)


def _csp_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
