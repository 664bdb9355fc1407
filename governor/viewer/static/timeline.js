// A row for each step, under the step that it ran inside, with a bar for when it ran. Only the rows in view are drawn.
"use strict";

const ROW_HEIGHT = 28;
const SPARE_ROWS = 30;
const MAX_INDENTS = 6;
const TICKS = 5;
const ZOOM_FROM_STEPS = 200; // In a longer run, bars on the whole run's scale are too thin to compare.

class Timeline {
  constructor() {
    this.zoom = h("input", { type: "checkbox" });
    this.axis = h("div.axis", { "aria-hidden": true });
    this.list = h("div.spans", {});
    this.pane = h("div.scroller", { role: "group", "aria-label": "Steps", tabindex: -1 }, this.list);
    const head = h("div.timeline-head", {}, h("label", {}, this.zoom, "Zoom to rows in view"), this.axis);
    this.element = h("div.timeline", {}, head, this.pane);
    this.rows = [];
    this.places = new Map();
    this.drawn = new Map();
    this.zoom.onchange = this.pane.onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(this.pane);
  }

  get steps() {
    return this.rows.map((row) => row.step);
  }

  show(run) {
    if (!this.rows.length) this.zoom.checked = run.steps.length > ZOOM_FROM_STEPS;
    this.rows = [];
    this.addRows(nestRun(run).root, 0);
    this.places = new Map(this.rows.map((row, place) => [row.step.id, place]));
    this.whole = extent([{ start: 0, end: 0 }, ...this.rows]);
    this.list.style.height = `${this.rows.length * ROW_HEIGHT}px`;
    this.draw();
  }

  // A step that is not recorded yet has no times, so it spans those of the steps inside it.
  addRows(box, depth) {
    return box.inside.toSorted((a, b) => a.step.number - b.step.number).map((child) => {
      const { step } = child;
      const row = { step, depth, start: step.start, end: step.start + step.ms };
      this.rows.push(row);
      const inside = this.addRows(child, depth + 1);
      return step.missing ? Object.assign(row, extent(inside)) : row;
    });
  }

  highlight(selected, diagnosis) {
    Object.assign(this, { selected, suspect: diagnosis?.suspects[0]?.[0] });
    this.draw();
  }

  draw() {
    if (!this.rows.length) return;
    const first = Math.floor(this.pane.scrollTop / ROW_HEIGHT);
    const last = first + Math.ceil(this.pane.clientHeight / ROW_HEIGHT);
    const inView = this.rows.slice(first, last + 1);
    const scale = this.zoom.checked ? zoomedExtent(inView) : this.whole;
    const length = scale.end - scale.start || 1;
    fill(this.axis, Array.from({ length: TICKS }, (_, n) => h("span", {}, tickText(scale.start + (n * length) / (TICKS - 1), scale.end, length))));

    const entry = this.rows[this.places.get(this.selected)] ?? inView[0] ?? this.rows[0];
    const old = this.drawn;
    this.drawn = new Map();
    for (const row of new Set([...this.rows.slice(Math.max(first - SPARE_ROWS, 0), last + SPARE_ROWS), entry])) {
      const { id } = row.step;
      const line = old.get(id) ?? this.list.appendChild(h("a", { "data-step": id, title: id }));
      old.delete(id);
      this.drawn.set(id, line);
      line.tabIndex = row === entry ? 0 : -1;
      this.drawRow(row, line, (time) => Math.min(Math.max((100 * (time - scale.start)) / length, 0), 100));
    }
    for (const line of old.values()) line.remove();
  }

  drawRow({ step, depth, start, end }, line, percent) {
    const [selected, suspect] = [step.id === this.selected, step.id === this.suspect];
    Object.assign(line, { href: stepUrl(step.id), className: classes(`span ${step.kind} ${step.status}`, { selected, suspect }), ariaCurrent: selected });
    line.style.cssText = `top: ${this.places.get(step.id) * ROW_HEIGHT}px; --depth: ${Math.min(depth, MAX_INDENTS)}; --from: ${percent(start)}%; --to: ${percent(end)}%`;
    const note = suspect ? "First suspect" : step.outcome;
    const state = [note, step.took].join();
    if (line.state === state) return;
    line.state = state;
    fill(line, h("span.name", {}, h("b", {}, step.id), note && h("small", {}, note)), h("span.track", {}, h("i", {})), h("time", {}, step.took), h("span.cost", {}, step.cost));
  }

  reveal(id, focus) {
    if (!this.places.has(id)) return;
    const { pane } = this;
    const top = this.places.get(id) * ROW_HEIGHT;
    if (top < pane.scrollTop || top + ROW_HEIGHT > pane.scrollTop + pane.clientHeight) pane.scrollTop = top - pane.clientHeight / 2;
    this.draw();
    if (focus) this.drawn.get(id).focus({ preventScroll: true });
  }
}

function extent(rows) {
  return rows.reduce((all, { start, end }) => ({ start: Math.min(all.start, start), end: Math.max(all.end, end) }), { start: Infinity, end: -Infinity });
}

// A step that holds others may last far longer than the rows in view, and is cut off at the edge.
function zoomedExtent(rows) {
  const leaves = rows.filter((row, place) => !(rows[place + 1]?.depth > row.depth));
  return { start: extent(rows).start, end: extent(leaves).end };
}

// In the unit, and with the digits, that tell the ticks of an axis of this length apart.
function tickText(ms, end, length) {
  const [size, unit] = [[3_600_000, "h"], [60_000, "min"], [1000, "s"]].find(([size]) => Math.max(length / 2, end / 100) >= size) ?? [1, "ms"];
  const digits = Math.min(Math.max(Math.ceil(-Math.log10(length / size / 40)), 0), 6);
  return `${(ms / size).toLocaleString("en", { maximumFractionDigits: digits })} ${unit}`;
}
