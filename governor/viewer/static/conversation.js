// The messages and tool calls of a run, as governor/viewer/conversation.py read them from its steps.
"use strict";

class Conversation {
  constructor(source) {
    this.source = source;
    this.steps = [];
    this.notes = h("div", {});
    this.list = new PagedList("entries", (entry) => this.entry(entry));
    this.element = h("div.scroller", { role: "group", "aria-label": "Conversation", tabindex: -1 }, h("div.reading", {}, this.notes, this.list.element));
  }

  async show(run) {
    const { entries, notes } = await this.source.conversation();
    const items = entries.filter((entry) => entry.own || entry.parts.length);
    const steps = stepsOf(run, items);
    const byId = new Map(steps.map((step) => [step.id, step]));
    const byStep = Map.groupBy(items, (entry) => entry.step);
    const text = (id) => byStep.get(id).flatMap((entry) => entry.parts.map((part) => part.text)).join(" ");
    this.steps = steps.map((step) => ({ ...step, text: text(step.id) })); // The page's search reads it.
    fill(
      this.notes,
      notes.length > 0 && h("div.omitted", {}, h("h2", {}, "Not all of it was recorded"), notes.map((note) => h("p", {}, withCode(note)))),
      !items.length && h("div.empty", {}, h("h2", {}, "No conversation"), h("p", {}, "This run called no model and no tool. The graph and the timeline show its nodes.")),
    );
    // A message that a step only read leads to that step, but is not marked as it.
    this.list.show(items.map((entry) => ({ ...entry, step: entry.own ? entry.step : null, of: byId.get(entry.step) ?? { id: entry.step } })));
  }

  entry({ role, speaker, own, parts, failures, of }) {
    const part = ({ label, text, code, remark }) =>
      h("div.part", {}, label && h("span.muted", {}, label), h("div", {}, text && h(code ? "code" : "p", {}, text), remark && h("small", {}, remark)));
    const heading = own
      ? [of.status && of.status !== "ok" && status(of.status), h("span.muted", {}, [of.took, of.cost].filter(Boolean).join(" · ")), h("a.chip", { href: stepUrl(of.id), "data-step": of.id }, of.id)]
      : [];
    const item = h(`article.message.from-${role}`, {},
      h("header", {}, h("b", {}, speaker), heading),
      parts.map(part),
      failures.map(([code, message]) => h("p.fault", {}, h("span.code", {}, code), " ", message)),
    );
    return selectable(item, of.id);
  }

  highlight(selected, diagnosis) {
    this.list.highlight(selected, diagnosis?.suspects[0]?.[0]);
  }

  reveal(id, focus) {
    this.list.reveal(id, focus);
  }
}

// Only for Governor's own sentences, which set names in backticks.
function withCode(sentence) {
  return sentence.split("`").map((piece, place) => (place % 2 ? h("code", {}, piece) : piece));
}
