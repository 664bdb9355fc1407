"""Rules that a model proposes from a written policy. Its answer is untrusted: each rule is validated and audited."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from governor.errors import GovernorError, ProtocolError
from governor.protocol import Protocol, load
from governor.tuning.audit.auditor import Auditor
from governor.tuning.audit.missing_data import MissingData
from governor.tuning.audit.report import RunAudit
from governor.tuning.history.model import PastRun
from governor.tuning.suggest.draft import Draft, SuggestedValue, tool_pattern
from governor.tuning.suggest.evidence import Evidence, is_completed
from governor.util.error_text import quoted, shorten
from governor.util.formatting import pluralize

MAX_RULES = 50

INSTRUCTIONS = f"""\
You turn a written policy for an agent into rules that are checked on its tool calls.
Answer with one JSON array of at most {MAX_RULES} objects, and nothing else. Each is one rule:
{{"tool": <a tool's name>, "key": <one of those below>, "value": <its value>, "why": <the policy's rule, briefly>}}

requires: a CEL condition that must hold before the call.
ensures: a CEL condition that must hold after it.
approval: a CEL condition under which a person must approve the call.
after: a list of tools that must have succeeded earlier.
grounded: a list of arguments whose values must come from the user or from an earlier result.
max_calls: the most calls to the tool in one run.
max_repeats: the most calls with equal arguments and results.

Conditions see `args`, `results.<tool>` (that tool's last good result), `calls.<tool>` (a count) and, in `ensures`,
`result`. A condition that reads something absent refuses the call, so test with has(). An example:
!has(results.get_order) || args.amount <= results.get_order.total

Use only the tools and fields that are listed. Leave out whatever cannot be checked on tool calls, and whatever you
are unsure of: refusing a good call costs more than missing a rule."""

_MERGERS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("requires", "ensures"), "({}) && ({})".format),
    "approval": "({}) || ({})".format,
    **dict.fromkeys(("after", "grounded"), lambda old, new: list(dict.fromkeys([*old, *new]))),
    **dict.fromkeys(("max_calls", "max_repeats"), min),
}
"""The keys that may be proposed, each with the function that merges two of its values."""
_ARRAY = re.compile(r"\[\s*[{\]]")


@dataclass(slots=True)
class ProposedRule:
    """One rule from the model, and the counts from auditing it."""

    tool: str
    key: str
    value: Any
    why: str
    protocol: Protocol
    """Only this rule, plus the suggested `error_when` conditions."""
    runs: int = 0
    refused: int = 0
    undecided: int = 0
    first_refusal: str = ""
    pending: Counter[str] = field(default_factory=Counter)
    """The completed runs that call the tool and whose audit has not finished."""

    def add_audits(self, audits: list[RunAudit]) -> None:
        for audit in audits:
            if audit.run in self.pending:
                self.pending -= Counter([audit.run])
                rule = f"tools.{self.tool}.constraints.{self.key}"
                places = [f"{each.step} of " for each in audit.findings if each.rule.startswith(rule)]
                reasons = {each.reason for each in audit.undecided if each.rule.startswith(rule)}
                places += [""] * (MissingData.APPROVAL.reason in reasons)
                self.runs += 1
                self.refused += bool(places)
                self.undecided += bool(reasons) and not places
                if places and not self.first_refusal:
                    self.first_refusal = places[0] + audit.run

    def to_suggested_value(self, model: str) -> SuggestedValue:
        verb = "ask a person in" if self.key == "approval" else "refuse"
        verdict = f"it would {verb} {self.refused:,} of the {pluralize(self.runs, 'run')} that call the tool"
        verdict += f", first at {self.first_refusal}" if self.refused else ""
        verdict += f", and cannot be decided in {self.undecided:,}" if self.undecided else ""
        path = ("tools", tool_pattern(self.tool), "constraints", self.key)
        live = self.runs > 0 and not (self.refused or self.undecided)
        return SuggestedValue(path, self.value, f"From {model}: {self.why} Audit: {verdict}.", live)


def build_question(policy: str, evidence: Evidence) -> str:
    """The prompt. It has the policy and the tools' names and types, but no value from any run."""
    tools = {
        name: {
            "arguments": {key: shape.outline() for key, shape in tool.arguments.items()},
            "result": tool.results.inferred.outline(),
        }
        for name, tool in evidence.tools.items()
    }
    return f"The tools:\n{json.dumps(tools, ensure_ascii=False)}\n\nThe policy:\n{policy}"


def add_proposals(
    draft: Draft, answer: str, model: str, evidence: Evidence, runs: Iterable[PastRun], *, partial: bool
) -> None:
    """Parse the model's answer, audit each rule on `runs`, and add the rules to `draft`."""
    items, proposals = _parse_answer(answer, model), []
    errors = {
        each.path[1]: {"error_when": each.value} for each in draft.values if each.path[-1] == "error_when"
    }
    for item in items[:MAX_RULES]:
        try:
            proposals.append(_parse_rule(item, evidence, errors))
        except ProtocolError as error:
            draft.left_out.append(f"A rule from {model}, {shorten(json.dumps(item), 300)}: {error}")
    if len(items) > MAX_RULES:
        draft.left_out.append(f"The rules from {model} after the first {MAX_RULES}.")
    _audit(proposals, runs, partial)
    draft.heading.append(f"{model} proposed {pluralize(len(items), 'rule')}. Read each against the policy.")
    proposed = [each.to_suggested_value(model) for each in proposals]
    for path in dict.fromkeys(each.path for each in proposed):
        try:
            lines = _merge([each for each in (*draft.values, *proposed) if each.path == path])
        except ProtocolError as error:
            draft.left_out.append(f"The rules from {model} for one key, once joined: {error}")
        else:
            draft.values[:] = [*(each for each in draft.values if each.path != path), *lines]


def _parse_answer(answer: str, model: str) -> list[Any]:
    """The JSON array in an answer, which may have prose or a code fence around it."""
    if found := _ARRAY.search(answer):
        with suppress(ValueError, RecursionError):
            return list(json.JSONDecoder().raw_decode(answer, found.start())[0])
    raise GovernorError(
        f"The answer of {model} is not a whole JSON array of rules: {quoted(answer)}. "
        "Try again, with another model, or without --model."
    )


def _parse_rule(item: Any, evidence: Evidence, errors: dict[str, Any]) -> ProposedRule:
    tool, key, value = map((item if isinstance(item, dict) else {}).get, ("tool", "key", "value"))
    if not isinstance(tool, str) or not isinstance(key, str) or value in (None, "", [], {}):
        raise ProtocolError("It needs a `tool`, a `key` and a `value`.")
    if key not in _MERGERS:
        raise ProtocolError(f"Its key is not one of {', '.join(_MERGERS)}.")
    protocol = _single_rule_protocol(tool_pattern(tool), key, value, errors)
    limits = protocol.entry("tool", tool).constraints
    if unknown := [name for name in (tool, *limits.after) if name not in evidence.tools]:
        raise ProtocolError(f"No run calls {unknown[0]}, so it cannot be audited.")
    value = getattr(limits, "max_calls_per_task" if key == "max_calls" else key)
    if value is None:
        raise ProtocolError("It sets no limit.")
    if isinstance(value, dict):
        raise ProtocolError("Its value must be a list.")
    why = shorten(str(item.get("why") or "It gave no reason."), 300)
    return ProposedRule(tool, key, list(value) if isinstance(value, tuple) else value, why, protocol)


def _single_rule_protocol(pattern: str, key: str, value: Any, errors: dict[str, Any]) -> Protocol:
    return load({"tools": errors | {pattern: errors.get(pattern, {}) | {"constraints": {key: value}}}})


def _audit(proposals: list[ProposedRule], runs: Iterable[PastRun], partial: bool) -> None:
    """Audit each rule separately, so that none hides another, in one pass over the runs."""
    with ExitStack() as stack:
        auditors = [stack.enter_context(Auditor(each.protocol, partial=partial)) for each in proposals]
        for run in runs:
            called = {step.name for step in run.steps if step.kind == "tool"} if is_completed(run) else ()
            for proposal, auditor in zip(proposals, auditors, strict=True):
                if proposal.tool in called:
                    proposal.pending[run.id] += 1
                proposal.add_audits(auditor.add(run))
        for proposal, auditor in zip(proposals, auditors, strict=True):
            proposal.add_audits(auditor.finish())


def _merge(values: list[SuggestedValue]) -> list[SuggestedValue]:
    """Merge the values for one key into at most one enabled line, and one disabled line that would replace it."""
    path = values[0].path
    lines: list[SuggestedValue] = []
    for live in (True, False):
        if own := [each for each in values if each.live == live]:
            value = reduce(_MERGERS[path[-1]], (each.value for each in (*lines, *own)))
            _single_rule_protocol(path[1], path[-1], value, {})
            evidence = [each.evidence for each in own] + ["It would replace the line above."] * len(lines)
            if not lines or lines[0].value != value:
                lines.append(SuggestedValue(path, value, " ".join(evidence), live))
    return lines
