// Draws the boxes and edges that layout.js placed, and highlights the selection.
"use strict";

const MAX_FULLY_DRAWN_STEPS = 500; // In a longer run, only what is near the screen is drawn.
const MINIMAP_SLOTS = 200; // marker positions on the strip beside the graph

class Graph {
  constructor() {
    this.lines = h("svg", { "aria-hidden": true });
    this.cards = h("div", {});
    this.canvas = h("div.canvas", {}, this.cards, this.lines);
    this.pane = h("div.pane", { role: "group", "aria-label": "Steps", tabindex: -1 }, this.canvas);
    this.strip = h("div.strip", { "aria-hidden": true });
    this.element = h("div.graph", {}, this.pane, this.strip);
    this.boxes = new Map();
    this.placed = { boxes: [], edges: [] };
    this.drawn = new Map();
    this.highlight(null, null);
    this.pane.addEventListener("scroll", () => this.boxes.size > MAX_FULLY_DRAWN_STEPS && this.draw());
    new ResizeObserver(() => this.run && this.pane.isConnected && this.show(this.run)).observe(this.pane);
  }

  get steps() {
    return this.placed.boxes.map((box) => box.step);
  }

  // Lays the run out again, and keeps the scroll position on what the user is looking at.
  show(run) {
    const { pane } = this;
    const visible = (box) => box && box.top >= pane.scrollTop && box.top < pane.scrollTop + pane.clientHeight;
    const anchor = [this.boxes.get(this.selected), ...this.placed.boxes].find(visible);
    const offset = anchor && anchor.top - pane.scrollTop;
    const atEnd = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 4;
    const following = this.run?.status === "running" && this.run !== run && atEnd && !this.selected;
    this.run = run;

    const { root, boxes } = nestRun(run);
    measure(root, pane.clientWidth);
    const width = Math.max(root.width, pane.clientWidth);
    this.height = root.height + FRAME.head;
    this.boxes = boxes;
    this.placed = place(root, Math.floor(width / 2), 0);
    Object.assign(this.canvas.style, { width: `${width}px`, height: `${this.height}px` });

    if (following) pane.scrollTop = pane.scrollHeight;
    else if (anchor && boxes.has(anchor.step.id)) pane.scrollTop = boxes.get(anchor.step.id).top - offset;
    this.highlight(this.selected, this.diagnosis);
  }

  // Highlights everything upstream of a step, and the diagnosis's first suspect and path.
  highlight(selected, diagnosis) {
    Object.assign(this, { selected, diagnosis });
    this.upstream = new Set(this.boxes.has(selected) ? [selected] : []);
    for (const id of this.upstream) {
      for (const source of this.boxes.get(id)?.step.upstream ?? []) this.upstream.add(source);
    }
    const path = diagnosis?.path ?? [];
    this.next = new Map(path.map((id, place) => [id, path[place + 1]]));
    [this.suspect, this.evidence] = diagnosis?.suspects[0] ?? [];
    this.canvas.classList.toggle("focused", this.upstream.size > 0);
    this.draw();
    this.drawMinimap();
  }

  // Elements are reused between draws, which preserves the keyboard focus.
  draw() {
    const margin = this.boxes.size > MAX_FULLY_DRAWN_STEPS ? 2 * this.pane.clientHeight : Infinity;
    const near = ({ top, bottom }) => bottom > this.pane.scrollTop - margin && top < this.pane.scrollTop + margin;
    const old = this.drawn;
    this.drawn = new Map();
    const keep = (key, make) => {
      this.drawn.set(key, old.get(key) ?? make());
      old.delete(key);
      return this.drawn.get(key);
    };
    const entry = this.boxes.get(this.selected) ?? this.placed.boxes.find(near);
    for (const box of this.placed.boxes.filter((box) => box === entry || near(box))) {
      const { id } = box.step;
      const card = keep(id, () => this.cards.appendChild(h("a", { "data-step": id })));
      card.tabIndex = box === entry ? 0 : -1;
      this.drawBox(box, card);
    }
    for (const edge of this.placed.edges.filter(near)) {
      const ends = { "data-from": edge.from.step.id, "data-to": edge.to.step.id };
      this.drawEdge(edge, keep(JSON.stringify(ends), () => this.lines.appendChild(h("path", ends))));
    }
    for (const element of old.values()) element.remove();
  }

  drawBox(box, card) {
    const { step, left, top, width, height, depth } = box;
    const suspect = step.id === this.suspect;
    const frame = box.inside.length > 0;
    const note = (suspect && this.evidence[0]) || step.outcome || (frame ? "" : step.note);
    const className = classes(`step ${step.kind} ${step.status}`, {
      frame,
      suspect,
      warned: step.status === "ok" && step.outcome,
      upstream: this.upstream.has(step.id),
      holding: box.inside.some((child) => this.upstream.has(child.step.id)),
      path: this.next.has(step.id),
      selected: step.id === this.selected,
    });
    const href = stepUrl(step.id);
    const state = [href, className, note, step.took, left, top, width, height, depth].join();
    if (card.state === state) return;
    Object.assign(card, { state, href, className, title: step.id, ariaCurrent: step.id === this.selected });
    Object.assign(card.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
    card.style.zIndex = depth;
    fill(card, h("b", {}, step.id), h("time", {}, step.took), note && h("small", {}, note));
  }

  drawEdge({ pairs, control, shape }, line) {
    const path = pairs.some(([source, target]) => this.next.get(source) === target);
    const className = classes("edge", { control, path, upstream: pairs.some(([, target]) => this.upstream.has(target)) });
    if (line.getAttribute("d") !== shape) line.setAttribute("d", shape);
    if (line.getAttribute("class") === className) return;
    line.setAttribute("class", className);
    if (path) this.lines.append(line); // over those that share its lane
  }

  // A minimap of the whole run, with a link for each failed, selected or suspect step.
  drawMinimap() {
    const tick = (box, className) => {
      const element = h(`a.${className}`, { href: stepUrl(box.step.id), title: box.step.id, tabindex: -1 });
      element.style.top = `${(100 * box.top) / this.height}%`;
      return element;
    };
    const failed = this.placed.boxes.filter(({ step }) => ["failed", "refused"].includes(step.status));
    const spaced = Map.groupBy(failed, (box) => Math.floor((MINIMAP_SLOTS * box.top) / this.height));
    const [suspect, selected] = [this.suspect, this.selected].map((id) => this.boxes.get(id));
    this.strip.classList.toggle("needed", this.height > 1.5 * this.pane.clientHeight);
    fill(
      this.strip,
      [...spaced.values()].map(([box]) => tick(box, box.step.status)),
      selected && tick(selected, "selected"),
      suspect && tick(suspect, "suspect"),
    );
  }

  // Scrolls to a step if it is off screen.
  reveal(id, focus) {
    const { pane } = this;
    const box = this.boxes.get(id);
    if (!box) return;
    if (box.top < pane.scrollTop || box.top + FRAME.head > pane.scrollTop + pane.clientHeight) {
      pane.scrollTo(box.left + (box.width - pane.clientWidth) / 2, box.top - pane.clientHeight / 2);
    }
    if (focus) this.drawn.get(id)?.focus({ preventScroll: true });
  }
}
