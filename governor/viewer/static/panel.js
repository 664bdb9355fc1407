// The panel beside the views: the run, or the step that is selected.
"use strict";

const MAX_LISTED = 12;
const KEYS = [["↑ ↓", "move"], ["s", "suspect"], ["/", "find"], ["1 2 …", "views"], ["Esc", "clear"]];

function runPanel(run, view) {
  const failed = run.steps.filter((step) => step.outcome && step.status !== "interrupted");
  return [
    run.stopped_by && section("Stopped by", failure(run.stopped_by), stepLink(run.stopped_by.step)),
    run.feedback && section("Feedback", run.feedback.note && h("p.feedback", {}, run.feedback.note), h("p.muted", {}, `${run.feedback.verdict}, ${run.feedback.at}`)),
    run.steps.length > 0 && diagnosisSection(run.diagnosis, "in this run"),
    section("Steps with failures", collapsedList(failed, (step) => h("p.row", {}, stepLink(step.id), h("span.muted", {}, step.outcome)))),
    section("Spending by pool", facts(run.pools)),
    section("Labels", facts(run.labels)),
    section("Run", facts(run.facts)),
    view === "graph" && section(
      "Reading the graph",
      h("p.muted", {}, "Click a step to see everything upstream of it."),
      h("p.legend", {}, h("span.data", {}, "data"), h("span.control", {}, "control"), h("span.path", {}, "from the suspect")),
    ),
    section("Keys", h("p.keys", {}, KEYS.map(([key, meaning]) => h("span", {}, h("kbd", {}, key), meaning)))),
  ];
}

function stepPanel(step, detail, boxes) {
  const heading = h("header", {},
    h("h2", {}, step.id),
    h("a.close", { href: stepUrl(null), "aria-label": "Back to the run" }, "×"),
    h("p", {}, status(step.status), h("span.muted", {}, [step.kind, step.took].filter(Boolean).join(" · "))),
  );
  if (step.missing) return [heading, section("Not recorded yet", h("p.muted", {}, "A step is recorded when it ends."))];
  const control = new Set(step.control);
  const source = (id) => (boxes.has(id) ? stepLink(id) : h("span.chip", {}, id));
  const links = (ids) => ids.length > 0 && h("p.chips", {}, collapsedList(ids, source));
  return [
    heading,
    diagnosisSection(detail.diagnosis, "here or upstream"),
    section("Failures", detail.failures.map(failure)),
    section("Deviations from earlier runs", detail.deviations.map((text) => h("p", {}, text))),
    content("Output", detail.output),
    content("Input", detail.input),
    section("Where its arguments came from", facts(detail.origins.map(([name, ids]) => [name, links(ids)]))),
    section("Fed by", links(step.upstream.filter((id) => !control.has(id)))),
    section("Triggered by", links(step.control)),
    section("Step", facts(detail.facts)),
  ];
}

function diagnosisSection(diagnosis, where) {
  if (!diagnosis) {
    const advice = "This run is too long for the file to hold every diagnosis. Ask `governor why` with --step.";
    return h("section.verdict", {}, h("h3", {}, "Not diagnosed"), h("p.muted", {}, advice));
  }
  const { suspects: [first, ...others], path } = diagnosis;
  const notes = diagnosis.notes.map((note) => h("p.note", {}, note));
  if (!first) {
    return h("section.verdict", {}, h("h3", {}, "No suspect"), h("p", {}, `No evidence points to a step ${where}.`), notes);
  }
  const suspect = ([id, evidence]) => h("div", {}, stepLink(id), h("ul.evidence", {}, evidence.map((text) => h("li", {}, text))));
  return [
    h("section.verdict.found", {}, h("h3", {}, "First suspect"), suspect(first),
      path.length > 1 && h("p.chips.trail", { "aria-label": "Path" }, collapsedList(path, stepLink)), notes),
    others.length > 0 && h("details", {}, h("summary", {}, `Other suspects (${others.length})`), collapsedList(others, suspect)),
  ];
}

function failure({ code, message, action }) {
  return h("div.failure", {}, h("span.code", {}, code), h("p", {}, message), h("p.muted", {}, action));
}

function content(name, side) {
  if (!side) return null;
  const pieces = side.preview?.split(/(?<=,)/).map((piece) => [piece, h("wbr", {})]);
  const preview = pieces ? h("pre", { tabindex: 0 }, pieces) : h("p.muted", {}, "Its content was not captured.");
  return section([name, h("span", {}, side.size)], preview, h("p.hash", { title: side.hash }, side.hash));
}

// A section that would be empty is left out.
function section(title, ...children) {
  return children.flat().some(Boolean) && h("section", {}, h("h3", {}, title), children);
}

function facts(pairs) {
  return pairs.length > 0 && h("dl", {}, pairs.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

// Both ends of a long list, with a button for the rest.
function collapsedList(items, show) {
  if (items.length <= MAX_LISTED) return items.map(show);
  const rest = items.slice(MAX_LISTED / 3, -MAX_LISTED / 3);
  const more = h("button.chip", {}, `${rest.length.toLocaleString("en")} more`);
  more.onclick = () => more.replaceWith(fill(document.createDocumentFragment(), rest.map(show)));
  return [items.slice(0, MAX_LISTED / 3).map(show), more, items.slice(-MAX_LISTED / 3).map(show)];
}

function stepLink(id) {
  return h("a.chip", { href: stepUrl(id) }, id);
}

function status(word) {
  return h(`span.status.${word}`, {}, word);
}
