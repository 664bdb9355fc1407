// The run page's state is in the URL's fragment, so a link shares it and Back undoes it. That works in a file too.
"use strict";

function address() {
  const state = new URLSearchParams(location.hash.slice(1));
  return { view: state.get("view"), against: state.get("against"), step: state.get("step") };
}

// The address with some parts changed. `null` removes one.
function urlWith(changes) {
  return `#${new URLSearchParams(Object.entries({ ...address(), ...changes }).filter(([, value]) => value))}`;
}

const stepUrl = (step) => urlWith({ step });
const runUrl = (id, state = {}) => `/run?${new URLSearchParams({ id })}#${new URLSearchParams(state)}`;
