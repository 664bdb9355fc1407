// A list of items that belong to steps, shown a page at a time. Selecting a step turns to its page.
"use strict";

const PAGE_LENGTH = 100;

class PagedList {
  // `render(item)` gives an item's element. `item.step` is the id of its step, if it has one.
  constructor(noun, render) {
    Object.assign(this, { noun, render, items: [], page: 0, drawn: [] });
    this.element = h("div.paged", {});
  }

  // Items that are unchanged keep their elements, and so their focus and selected text.
  show(items) {
    this.items = items;
    this.page = Math.max(Math.min(this.page, Math.ceil(items.length / PAGE_LENGTH) - 1), 0);
    const shown = items.slice(this.page * PAGE_LENGTH, (this.page + 1) * PAGE_LENGTH);
    const old = this.drawn;
    this.drawn = shown.map((item, place) => {
      const key = JSON.stringify([item, stepUrl(null)]);
      return old[place]?.key === key ? old[place] : { key, item, element: this.render(item) };
    });
    const kept = new Set(this.drawn.map((each) => each.element));
    for (const child of [...this.element.children]) if (!kept.has(child)) child.remove();
    this.drawn.forEach(({ element }, place) => element.isConnected || this.element.insertBefore(element, this.element.children[place] ?? null));
    if (items.length > PAGE_LENGTH) {
      this.element.prepend(this.pager());
      this.element.append(this.pager());
    }
    this.highlight(this.selected, this.suspect);
  }

  pager() {
    const button = (name, page) => {
      const element = h("button.chip", {}, name);
      element.disabled = page < 0 || page * PAGE_LENGTH >= this.items.length;
      element.onclick = () => {
        this.turnTo(page);
        this.element.scrollIntoView();
        const enabled = [...this.element.firstChild.querySelectorAll("button:enabled")];
        (enabled.find((each) => each.textContent === name) ?? enabled[0]).focus({ preventScroll: true });
      };
      return element;
    };
    const [from, to, all] = [this.page * PAGE_LENGTH + 1, this.page * PAGE_LENGTH + this.drawn.length, this.items.length].map((n) => n.toLocaleString("en"));
    return h("p.pages", {}, button("Earlier", this.page - 1), `${from} to ${to} of ${all} ${this.noun}`, button("Later", this.page + 1));
  }

  turnTo(page) {
    this.page = page;
    this.show(this.items);
  }

  highlight(selected, suspect) {
    Object.assign(this, { selected, suspect });
    for (const { item, element } of this.drawn) {
      element.classList.toggle("selected", Boolean(item.step) && item.step === selected);
      element.classList.toggle("suspect", Boolean(item.step) && item.step === suspect);
    }
  }

  reveal(id, focus) {
    const place = id ? this.items.findIndex((item) => item.step === id) : -1;
    if (place < 0) return;
    if (Math.floor(place / PAGE_LENGTH) !== this.page) this.turnTo(Math.floor(place / PAGE_LENGTH));
    const { element } = this.drawn[place % PAGE_LENGTH];
    element.scrollIntoView({ block: "nearest" });
    if (focus) element.querySelector("[data-step]").focus({ preventScroll: true });
  }
}

// A click anywhere in the item selects its step, unless it follows a link or selects text.
function selectable(item, id) {
  item.onclick = (event) => {
    if (!event.target.closest("a") && getSelection().type !== "Range") location.hash = stepUrl(id);
  };
  return item;
}

// The steps of a run that a list has an item for, in the list's order.
function stepsOf(run, items) {
  const byId = new Map(run.steps.map((step) => [step.id, step]));
  return [...new Set(items.map((item) => byId.get(item.step)))].filter(Boolean);
}
