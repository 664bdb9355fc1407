// The run's tool calls beside those of a good run, or the good runs to choose from.
"use strict";

class Comparison {
  constructor(source) {
    this.source = source;
    this.steps = [];
    this.list = new PagedList("calls", (call) => this.call(call));
    this.head = h("div.compared", {});
    this.onlyDifferent = h("input", { type: "checkbox" });
    this.onlyDifferent.onchange = () => this.showCalls();
    this.name = h("input", { placeholder: "A run's id, or the start of it", "aria-label": "The id of another run", required: "" });
    this.form = h("form.other-run", {}, this.name, h("button.chip", {}, "Compare"));
    this.form.onsubmit = (event) => {
      event.preventDefault();
      location.hash = urlWith({ against: this.name.value.trim() });
    };
    this.element = h("div.scroller", { role: "group", "aria-label": "Comparison", tabindex: -1 }, h("div.reading.wide", {}, this.head, this.list.element));
  }

  async show(run) {
    this.run = run;
    const head = run.comparison ? this.summary(run.comparison) : this.choices(run, await this.source.goodRuns());
    if (this.run !== run) return;
    const focused = document.activeElement;
    fill(this.head, head);
    if (this.head.contains(focused)) focused.focus();
    this.showCalls();
  }

  showCalls() {
    const calls = (this.run.comparison?.calls ?? []).filter((call) => call.differs || !this.onlyDifferent.checked);
    this.steps = stepsOf(this.run, calls);
    this.list.show(calls);
  }

  choices(run, offers) {
    const offer = ({ id, marked, same_input, request, facts }) =>
      h("a.offer", { href: urlWith({ against: id }) },
        h("header", {}, h("b.mono", {}, id), same_input && h("span.status.waiting", {}, "same input"), marked ? h("span.status.ok", {}, "marked right") : h("span.muted", {}, "no suspect")),
        request && h("p", {}, request),
        h("small", {}, facts.join(" · ")),
      );
    return [
      run.not_compared && h("p.fault", { role: "alert" }, run.not_compared),
      h("h2", {}, "Choose a good run"),
      h("p.muted", {}, "Given a run that did the same request right, this shows the writes that are missing, extra, or have other arguments."),
      this.form,
      offers.map(offer),
      !offers.length && h("p.muted", {}, withCode("No other completed run of this task was marked right or is without a suspect. Mark one with `governor feedback RUN --ok`.")),
    ];
  }

  summary({ against, summary, requests, calls }) {
    const side = (name, request) => h("div", {}, h("h3", {}, name), request && h("p", {}, request));
    return [
      h("header", {}, h("h2", {}, summary), h("label", {}, this.onlyDifferent, "Only writes that differ"), h("a.chip", { href: urlWith({ against: null }) }, "Choose another run")),
      h("div.sides", {}, side("This run", requests[0]), side(["The good run, ", h("a.mono", { href: runUrl(against) }, against)], requests[1])),
      !calls.length && h("p.muted", {}, "Neither run called a tool."),
    ];
  }

  call({ tool, step, kind, differs, verdict, sides: [ours, theirs] }) {
    const side = (name, call, link) =>
      h("div", { "data-side": name }, call
        ? [
            h("p", {}, h("a.chip", link, call.id, call === theirs && " ↗"), " ", call.status !== "ok" && status(call.status)),
            h("code", {}, call.arguments ?? "Its content was not recorded."),
            call.result && h("code.muted", {}, `→ ${call.result}`),
          ]
        : h("p.muted", {}, "No such call"));
    const item = h(differs ? "article.pair.differs" : "article.pair", {},
      h("header", {}, h("b", {}, tool), h("span.muted", {}, kind), h("span.outcome", {}, verdict)),
      h("div.sides", {},
        side("This run", ours, { href: stepUrl(step), "data-step": step }),
        side("The good run", theirs, { href: runUrl(this.run.comparison.against, { step: theirs?.id }) }),
      ),
    );
    return step ? selectable(item, step) : item;
  }

  highlight(selected, diagnosis) {
    this.list.highlight(selected, diagnosis?.suspects[0]?.[0]);
  }

  reveal(id, focus) {
    this.list.reveal(id, focus);
  }
}
