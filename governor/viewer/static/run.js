// The run page. The selection is in the URL, so a link shares it and Back undoes it.
"use strict";

const POLL_MS = { open: 1000, ended: 5000 }; // A run that has ended can still be resumed.

const embedded = document.getElementById("data");
const source = embedded ? embeddedSource(JSON.parse(embedded.textContent)) : serverSource();
const graph = new Graph();
const title = h("div.title", {});
const find = h("input", { type: "search", placeholder: "Find a step", "aria-label": "Find a step; Enter for the next" });
const notice = h("p.notice", { role: "status", hidden: "" });
const blank = h("div.empty", { hidden: "" }, h("h2", {}, "No steps yet"), h("p", {}, "A step is recorded when it ends."));
const panel = h("aside.panel", { "aria-label": "Details" });
let run = null;

function selectedId() {
  return new URLSearchParams(location.hash.slice(1)).get("step");
}

function select(id) {
  if (id !== undefined) location.replace(id ? stepUrl(id) : "#");
}

async function showSelection() {
  const id = selectedId();
  const step = graph.boxes.get(id)?.step;
  const detail = step && !step.missing ? await source.step(id) : null;
  if (id !== selectedId()) return;
  graph.highlight(step ? id : null, step ? detail?.diagnosis : run.diagnosis);
  const notFound = id && h("section", {}, h("p.muted", {}, `This run has no step ${id}.`));
  const fresh = h("div", {}, step ? stepPanel(step, detail, graph.boxes) : [notFound, runPanel(run)]);
  // Replace the panel only if it changed, so that open sections and selected text are kept.
  if (panel.shown !== fresh.innerHTML) {
    panel.shown = fresh.innerHTML;
    fill(panel, fresh);
  }
}

async function onHashChange() {
  const id = selectedId();
  graph.highlight(id, null);
  graph.reveal(id, document.activeElement !== find);
  panel.scrollTop = 0;
  await showSelection();
}

async function load() {
  const fresh = await source.run(run?.version);
  notice.hidden = true;
  if (!fresh) return;
  const first = !run;
  run = fresh;
  fill(title, h("h1", {}, run.task), status(run.status), h("span.mono", {}, run.id), h("span.muted", {}, run.summary.join(" · ")));
  blank.hidden = run.steps.length > 0;
  graph.show(run);
  await (first ? onHashChange() : showSelection());
}

function showError(error) {
  fill(notice, error.message).hidden = false;
}

async function poll() {
  const startedAt = performance.now();
  if (!run || !document.hidden) await load().catch(showError);
  const open = !run || ["running", "waiting"].includes(run.status);
  const pause = Math.max(open ? POLL_MS.open : POLL_MS.ended, 3 * (performance.now() - startedAt));
  if (source.live) setTimeout(poll, pause);
}

function inOrder() {
  const steps = graph.placed.boxes.map((box) => box.step);
  return [steps, steps.findIndex((step) => step.id === selectedId())];
}

function findNext() {
  const [steps, at] = inOrder();
  const wanted = find.value.trim().toLowerCase();
  const onwards = [...steps.slice(at + 1), ...steps.slice(0, at + 1)];
  const found =
    onwards.find((step) => step.id.toLowerCase() === wanted) ??
    onwards.find((step) => `${step.id} ${step.outcome}`.toLowerCase().includes(wanted));
  find.ariaInvalid = !found;
  select(found?.id);
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const [steps, at] = inOrder();
  const anywhere = {
    j: () => select(steps[at + 1]?.id),
    k: () => select(steps[at - 1]?.id),
    s: () => select(graph.suspect),
    "/": () => find.select(),
    Escape: () => select(null),
  };
  // In the panel these keys scroll.
  const inGraph = { ArrowDown: anywhere.j, ArrowUp: anywhere.k, Home: () => select(steps[0]?.id), End: () => select(steps.at(-1)?.id) };
  const inFind = { Enter: findNext, Escape: () => find.blur() };
  const keys = event.target === find ? inFind : panel.contains(event.target) ? anywhere : { ...anywhere, ...inGraph };
  if (event.key in keys) {
    event.preventDefault();
    keys[event.key]();
  }
}

fill(document.getElementById("run"), h("div.bar", {}, title, find), notice, h("div.stage", {}, graph.pane, blank, graph.strip), panel);
if (source.selected && !location.hash) history.replaceState(null, "", stepUrl(source.selected));
graph.canvas.addEventListener("click", (event) => event.target === graph.canvas && select(null));
addEventListener("hashchange", () => run && onHashChange().catch(showError));
addEventListener("keydown", onKey);
poll();
