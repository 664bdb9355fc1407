// Places a run's steps from top to bottom. Each step goes in the row below the last one that it waited for, so a
// loop is one column and a wide join wraps into several rows. A step with others inside it is a frame around
// their own layout, and an edge that enters or leaves a frame is drawn to the frame.
"use strict";

const CARD = { maxWidth: 280, minWidth: 176, height: 54 };
const FRAME = { head: 34, side: 10 };
const GAP = { across: 16, down: 34 };
const LANE = { width: 12, maxCount: 10 };

// A tree of boxes, one for each step. A step is stored when it ends, so a frame may have no step yet.
function nestRun({ steps, status }) {
  const missingStatus = status === "running" ? "running" : "unrecorded";
  const box = (step) => ({ step, depth: 0, inside: [], edges: new Map() });
  const root = box(null);
  const boxes = new Map(steps.map((step) => [step.id, box(step)]));
  for (const each of boxes.values()) {
    const { parent, number } = each.step;
    if (parent && !boxes.has(parent)) {
      const step = { id: parent, kind: "node", status: missingStatus, outcome: missingStatus, missing: true };
      boxes.set(parent, box({ ...step, number: number - 0.5, upstream: [], control: [] }));
    }
    each.outside = parent ? boxes.get(parent) : root;
    each.outside.inside.push(each);
  }
  for (const target of boxes.values()) {
    const control = new Set(target.step.control);
    for (const id of target.step.upstream) {
      if (boxes.has(id)) link(boxes.get(id), target, control.has(id));
    }
  }
  return { root, boxes };
}

// Adds an edge between the two sibling boxes that are, or contain, `source` and `target`.
function link(source, target, control) {
  const around = new Map();
  for (let box = source; box.outside; box = box.outside) around.set(box.outside, box);
  let to = target;
  while (!around.has(to.outside)) to = to.outside;
  const from = around.get(to.outside);
  if (from === to) return;
  if (!to.edges.has(from)) to.edges.set(from, { from, to, control: true, pairs: [] });
  const edge = to.edges.get(from);
  edge.control &&= control;
  edge.pairs.push([source.step.id, target.step.id]);
}

// Sets a box's size and its children's positions: `x` is a centre, measured from the box's own.
function measure(box, availableWidth) {
  if (!box.inside.length) {
    const width = Math.min(Math.max(Math.floor(availableWidth), CARD.minWidth), CARD.maxWidth);
    return Object.assign(box, { width, height: CARD.height, rows: [] });
  }
  box.rows = groupByRank(box.inside).flatMap((rank) => {
    const free = availableWidth - 2 * FRAME.side - (box.step ? 0 : 4 * LANE.width);
    const fitting = Math.floor((free + GAP.across) / (CARD.minWidth + 2 * FRAME.side + GAP.across));
    const columns = Math.max(Math.min(rank.length, fitting), 1);
    for (const child of rank) measure(child, (free + GAP.across) / columns - GAP.across);
    return wrap(rank, free);
  });
  let top = FRAME.head;
  box.rows.forEach((row, index) => {
    let left = -row.width / 2;
    Object.assign(row, { index, top, bottom: top + row.height, reach: [row.width / 2, row.width / 2] });
    for (const child of row.boxes) {
      Object.assign(child, { row, x: left + child.width / 2, y: top });
      left += child.width + GAP.across;
    }
    top = row.bottom + GAP.down;
  });
  chooseLanes(box);
  box.width = 2 * (box.rows.reduce((max, row) => Math.max(max, ...row.reach), 0) + FRAME.side);
  box.height = top - GAP.down + FRAME.side;
}

function groupByRank(boxes) {
  const ranks = [];
  let below = 0;
  for (const box of boxes.sort((a, b) => a.step.number - b.step.number)) {
    // Two frames that ran at once can feed each other. Only the edge from the earlier one counts.
    const earlier = [...box.edges.keys()].filter((from) => from.step.number < box.step.number);
    box.rank = earlier.reduce((rank, from) => Math.max(rank, from.rank + 1), box.step.missing ? below : 0);
    if (!box.step.missing) below = Math.max(below, box.rank + 1);
    (ranks[box.rank] ??= []).push(box);
  }
  return ranks;
}

function wrap(rank, availableWidth) {
  const rows = [];
  for (const box of rank) {
    let row = rows.at(-1);
    if (!row || row.width + GAP.across + box.width > availableWidth) {
      rows.push((row = { boxes: [], width: -GAP.across, height: 0 }));
    }
    row.boxes.push(box);
    row.width += GAP.across + box.width;
    row.height = Math.max(row.height, box.height);
  }
  return rows;
}

// An edge that passes rows goes around them. Those that leave one box share a lane on the left, and
// those that enter one share a lane on the right.
function chooseLanes(box) {
  const long = box.inside.flatMap((to) => [...to.edges.values()]).filter((e) => e.to.row.index !== e.from.row.index + 1);
  const leaving = Map.groupBy(long, (edge) => edge.from);
  const entering = Map.groupBy(long, (edge) => edge.to);
  const fansOut = (edge) => leaving.get(edge.from).length > entering.get(edge.to).length;
  const bundles = [];
  for (const [side, groups] of [leaving, entering].entries()) {
    for (const group of groups.values()) {
      const edges = group.filter((edge) => fansOut(edge) === (side === 0));
      let [first, last] = [Infinity, -1];
      for (const { from, to } of edges) {
        first = Math.min(first, from.row.index + 1, to.row.index);
        last = Math.max(last, from.row.index, to.row.index - 1);
      }
      if (edges.length) bundles.push({ side, edges, first, last });
    }
  }
  for (const { side, edges, first, last } of bundles.sort((a, b) => a.last - a.first - (b.last - b.first))) {
    const passed = box.rows.slice(first, last + 1);
    const clear = (row) => Math.min(row.reach[side] + LANE.width, row.width / 2 + LANE.maxCount * LANE.width);
    const reach = passed.reduce((max, row) => Math.max(max, clear(row)), 0);
    for (const row of passed) row.reach[side] = Math.max(row.reach[side], reach);
    for (const edge of edges) edge.lane = side ? reach : -reach;
  }
}

// Every box and edge in reading order, each with its `top` and `bottom` on the page.
function place(box, centre, top, placed = { boxes: [], edges: [] }) {
  for (const child of box.rows.flatMap((row) => row.boxes)) {
    Object.assign(child, { left: centre + child.x - child.width / 2, top: top + child.y, depth: box.depth + 1 });
    child.bottom = child.top + child.height;
    placed.boxes.push(child);
    place(child, centre + child.x, child.top, placed);
    for (const edge of child.edges.values()) {
      const ends = [edge.from.y + edge.from.height, edge.to.y];
      edge.top = top + Math.min(...ends);
      edge.bottom = top + Math.max(...ends);
      edge.shape = shape(edge, centre, top);
      placed.edges.push(edge);
    }
  }
  return placed;
}

function shape({ from, to, lane }, centre, top) {
  const [x1, y1, x2, y2] = [centre + from.x, top + from.y + from.height, centre + to.x, top + to.y - 1];
  const below = top + from.row.bottom;
  const points =
    lane === undefined
      ? [[x1, y1], [x1, y2 - 14], [x2, y2 - 14], [x2, y2]]
      : [[x1, y1], [x1, below + 9], [centre + lane, below + 9], [centre + lane, y2 - 14], [x2, y2 - 14], [x2, y2]];
  return `${rounded(points)}M${x2} ${y2}l-4 -4M${x2} ${y2}l4 -4`;
}

function rounded(points) {
  const towards = ([x, y], [toX, toY]) => {
    const step = (distance) => Math.sign(distance) * Math.min(7, Math.abs(distance) / 2);
    return `${x + step(toX - x)} ${y + step(toY - y)}`;
  };
  const corners = points.slice(1, -1).map((at, i) => `L${towards(at, points[i])}Q${at} ${towards(at, points[i + 2])}`);
  return `M${points[0]}${corners.join("")}L${points.at(-1)}`;
}
