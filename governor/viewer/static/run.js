// The run page: a heading, one of several views of the steps, and a panel for the step that is selected.
// A view has an `element`, its `steps` in order, and `show(run)`, `highlight(selected, diagnosis)` and `reveal(id, focus)`.
"use strict";

const POLL_MS = { open: 1000, ended: 5000 }; // A run that has ended can still be resumed.

const embedded = document.getElementById("data");
const source = embedded ? embeddedSource(JSON.parse(embedded.textContent)) : serverSource();
const views = new Map([["graph", new Graph()], ["timeline", new Timeline()], ["conversation", new Conversation(source)]]);
if (source.live) views.set("comparison", new Comparison(source)); // An export holds one run.
const tabs = new Map([...views.keys()].map((name) => [name, h("a", {}, name[0].toUpperCase() + name.slice(1))]));
const title = h("div.title", {});
const tags = h("div.tags", {});
const compared = h("p.against", {});
const find = h("input", { type: "search", placeholder: "Find a step", "aria-label": "Find a step; Enter for the next" });
const notice = h("p.notice", { role: "status", hidden: "" });
const blank = h("div.empty", {}, h("h2", {}, "No steps yet"), h("p", {}, "A step is recorded when it ends."));
const stage = h("div.stage", {});
const panel = h("aside.panel", { "aria-label": "Details" });
let run = null;
let boxes = new Map();
let shown = {}; // the run and the view that are drawn
let diagnosis = null;
let updates = Promise.resolve();

const viewName = () => (views.has(address().view) ? address().view : "graph");
const view = () => views.get(viewName());
const viewUrl = (name) => urlWith({ view: name === "graph" ? null : name });

function select(id) {
  if (id !== undefined) location.replace(stepUrl(id));
}

async function load() {
  const { against } = address();
  const fresh = await source.run(run?.version);
  if (!fresh) return;
  run = { ...fresh, against };
  boxes = nestRun(run).boxes;
  const verdict = run.feedback && h(run.feedback.ok ? "span.status.ok" : "span.status.failed", {}, run.feedback.verdict.toLowerCase());
  replaceIfChanged(title, h("h1", {}, run.task), status(run.status), verdict, h("span.mono", {}, run.id), h("span.muted", {}, run.summary.join(" · ")));
  replaceIfChanged(tags, run.tags.map(({ name, value, url }) =>
    h(source.live ? "a.chip" : "span.chip", source.live ? { href: url, title: `Runs with this ${name}` } : {}, h("span.muted", {}, name), " ", value),
  ));
}

async function showView() {
  const current = view();
  for (const [name, tab] of tabs) Object.assign(tab, { href: viewUrl(name), ariaCurrent: name === viewName() ? "page" : null });
  replaceIfChanged(compared, run.comparison && ["Against ", h("span.mono", {}, run.comparison.against), h("a.close", { href: urlWith({ against: null }), "aria-label": "Stop comparing" }, "×")]);
  if (shown.run === run && shown.view === current) return;
  const element = run.steps.length ? current.element : blank;
  if (stage.firstChild !== element) fill(stage, element);
  if (run.steps.length) await current.show(run);
  shown = { run, view: current };
}

async function showSelection() {
  const id = address().step;
  const step = boxes.get(id)?.step;
  const detail = step && !step.missing ? await source.step(id) : null;
  if (id !== address().step) return;
  diagnosis = step ? detail?.diagnosis : run.diagnosis;
  view().highlight(step ? id : null, diagnosis);
  const notFound = id && h("section", {}, h("p.muted", {}, `This run has no step ${id}.`));
  replaceIfChanged(panel, h("div", {}, step ? stepPanel(step, detail, boxes) : [notFound, runPanel(run, viewName())]));
}

async function showAddress() {
  if (!run || run.against !== address().against) await load();
  await showView();
  const { step } = address();
  view().highlight(step, null);
  view().reveal(step, document.activeElement !== find);
  panel.scrollTop = 0;
  await showSelection();
}

async function refresh() {
  const before = run;
  if (run) await load();
  if (!run || !notice.hidden) await showAddress();
  else if (run !== before) await showView().then(showSelection);
  notice.hidden = true;
}

// Updates run one at a time, so that a slow answer cannot replace a newer one.
function update(change) {
  updates = updates.then(change).catch((error) => {
    fill(notice, error.message).hidden = false;
  });
  return updates;
}

// Open sections, selected text and the focus are kept where nothing changed.
function replaceIfChanged(element, ...children) {
  const fresh = h("div", {}, children);
  if (element.shown === fresh.innerHTML) return;
  element.shown = fresh.innerHTML;
  fill(element, [...fresh.childNodes]);
}

async function poll() {
  const startedAt = performance.now();
  if (!run || !document.hidden) await update(refresh);
  const open = !run || !notice.hidden || ["running", "waiting"].includes(run.status);
  const pause = Math.max(open ? POLL_MS.open : POLL_MS.ended, 3 * (performance.now() - startedAt));
  if (source.live) setTimeout(poll, pause);
}

// Changes that come faster than they can be shown, as when a key is held, are shown as one.
function onHashChange() {
  const { hash } = location;
  update(() => hash === location.hash && showAddress());
}

function inOrder() {
  const { steps } = view();
  const selected = address().step;
  return [steps, steps.findIndex((step) => step.id === selected)];
}

function findNext() {
  const [steps, at] = inOrder();
  const wanted = find.value.trim().toLowerCase();
  const onwards = [...steps.slice(at + 1), ...steps.slice(0, at + 1)];
  const found =
    onwards.find((step) => step.id.toLowerCase() === wanted) ??
    onwards.find((step) => `${step.id} ${step.outcome} ${step.text ?? ""}`.toLowerCase().includes(wanted));
  find.ariaInvalid = !found;
  select(found?.id);
}

function onKey(event) {
  const isTyping = event.target !== find && event.target.matches("input:not([type=checkbox])");
  if (event.ctrlKey || event.metaKey || event.altKey || isTyping) return;
  const [steps, at] = inOrder();
  const anywhere = {
    ...Object.fromEntries([...views.keys()].map((name, place) => [place + 1, () => location.assign(viewUrl(name))])),
    j: () => select(steps[at + 1]?.id),
    k: () => select(steps[at - 1]?.id),
    s: () => select(diagnosis?.suspects[0]?.[0]),
    "/": () => find.select(),
    Escape: () => select(null),
  };
  // In the panel these keys scroll, as they do in a view that has no steps.
  const inView = { ArrowDown: anywhere.j, ArrowUp: anywhere.k, Home: () => select(steps[0]?.id), End: () => select(steps.at(-1)?.id) };
  const inFind = { Enter: findNext, Escape: () => find.blur() };
  const keys = event.target === find ? inFind : panel.contains(event.target) || !steps.length ? anywhere : { ...anywhere, ...inView };
  if (Object.hasOwn(keys, event.key)) {
    event.preventDefault();
    keys[event.key]();
  }
}

const toolbar = h("div.views", {}, h("nav", { "aria-label": "Views" }, [...tabs.values()]), compared, find);
fill(document.getElementById("run"), h("div.bar", {}, title, tags, toolbar), notice, stage, panel);
if (source.selected && !location.hash) history.replaceState(null, "", stepUrl(source.selected));
views.get("graph").canvas.addEventListener("click", (event) => event.target === event.currentTarget && select(null));
addEventListener("hashchange", onHashChange);
addEventListener("keydown", onKey);
poll();
