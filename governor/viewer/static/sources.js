// Where the run page gets its data. `run(version)` returns null if nothing has changed since that version.
"use strict";

function serverSource() {
  const id = new URLSearchParams(location.search).get("id");
  async function get(path, query) {
    const response = await fetch(`${path}?${new URLSearchParams({ id, ...query })}`).catch(() => {
      throw new Error("The viewer cannot be reached. This page may be out of date.");
    });
    if (response.status === 204) return null;
    const body = await response.json();
    if (!response.ok) throw new Error(body.error);
    return body;
  }
  return {
    live: true,
    run: (version = "") => get("/data/run", { version, against: address().against ?? "" }),
    step: (step) => get("/data/step", { step, against: address().against ?? "" }),
    conversation: () => get("/data/conversation"),
    goodRuns: () => get("/data/good-runs"),
  };
}

// An export: see governor/export/html.py.
function embeddedSource({ run, conversation, details, lists, selected }) {
  const byId = new Map(details);
  function list(entry) {
    const items = [];
    for (; entry >= 0; entry = lists[entry][0]) items.push(lists[entry][1]);
    return items.reverse();
  }
  const unpacked = (parts) => Object.fromEntries(Object.entries(parts).map(([part, entry]) => [part, list(entry)]));
  return {
    selected,
    run: async () => run,
    conversation: async () => conversation,
    step: async (id) => ({ ...byId.get(id), diagnosis: byId.get(id).diagnosis && unpacked(byId.get(id).diagnosis) }),
  };
}
