// Keeps a list page up to date by fetching it again.
"use strict";

const REFRESH_MS = 2000;

async function refresh() {
  const text = await (await fetch(location.href)).text();
  const fresh = new DOMParser().parseFromString(text, "text/html").querySelector("main");
  // A run that was not there yet has arrived, and its page has other scripts.
  if (fresh.id === "run") location.reload();
  else if (getSelection().type !== "Range") patch(document.querySelector("main"), fresh);
}

// Only what differs is replaced, so that scrolling, and a click under way, are not disturbed.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.childNodes.length === fresh.childNodes.length && old.cloneNode().isEqualNode(fresh.cloneNode())) {
    const children = [...fresh.childNodes];
    [...old.childNodes].forEach((child, place) => patch(child, children[place]));
  } else {
    old.replaceWith(fresh);
  }
}

async function refreshLoop() {
  const startedAt = performance.now();
  if (!document.hidden) {
    const focused = document.activeElement;
    document.getElementById("notice").hidden = await refresh().then(() => true, () => false);
    if (!focused.isConnected) [...document.links].find((link) => link.href === focused.href)?.focus({ preventScroll: true });
  }
  // A page that is slow to render is fetched less often, so that an open tab does not keep the store busy.
  setTimeout(refreshLoop, Math.max(REFRESH_MS, 10 * (performance.now() - startedAt)));
}

setTimeout(refreshLoop, REFRESH_MS);
