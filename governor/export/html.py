"""The viewer's run page as one HTML file, with its data and each step's diagnosis inside it."""

import base64
import hashlib
import html
import json
from collections.abc import Hashable, Iterable

from governor.attribution.diagnosis import diagnose
from governor.export import SIGNATURE, printable
from governor.records import RunReport, Step
from governor.viewer import RUN_SCRIPTS, RUN_STYLES, STATIC, run_data

FULLY_DIAGNOSED = 2_500
"""Steps. Each diagnosis reads the whole run, so in a longer run only some steps get one."""

_PAGE = """<!doctype html>
<!-- {signature} -->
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
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def render(report: RunReport, selected: Step | None) -> str:
    """The page opens with `selected` lit."""
    lists = _Lists()
    details = {step.id: run_data.detail(step) for step in report.steps}
    for step in _to_diagnose(report, selected):
        found = run_data.explanation(diagnose(report, step.id))
        details[step.id]["diagnosis"] = {part: lists.add(items) for part, items in found.items()}
    data = {
        "run": run_data.graph(report, diagnose(report)),
        "details": list(details.items()),
        "lists": list(lists.entries),
        "selected": selected and selected.id,
    }
    style, script = _joined(RUN_STYLES), _joined(RUN_SCRIPTS)
    return _PAGE.format(
        signature=SIGNATURE,
        policy=f"default-src 'none'; script-src {_allow(script)}; style-src {_allow(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'",
        title=html.escape(printable(f"{report.task} {report.id}")),
        style=style,
        script=script,
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


class _Lists:
    """Lists that share their beginnings, as the paths along one chain do. A list is named by its last entry."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, Hashable], int] = {}
        """The entry before and an item, and this entry's number."""

    def add(self, items: Iterable[Hashable]) -> int:
        last = -1
        for item in items:
            last = self.entries.setdefault((last, item), len(self.entries))
        return last


def _to_diagnose(report: RunReport, selected: Step | None) -> list[Step]:
    """The step asked for first, then the last to end, then those in trouble."""
    newest = sorted(report.steps, key=lambda step: step.ended_at, reverse=True)
    troubled = [step for step in newest if step.failures or step.deviations]
    wanted = {step.id: step for step in (*([selected] if selected else []), *newest[:10], *troubled, *newest)}
    return list(wanted.values())[: max(FULLY_DIAGNOSED**2 // max(len(newest), 1), 1)]


def _joined(names: Iterable[str]) -> str:
    return "\n".join((STATIC / name).read_text(encoding="utf-8") for name in names)


def _allow(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
