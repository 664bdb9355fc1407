// Keeps a list page up to date by fetching it again.
"use strict";

const REFRESH_MS = 2000;

// Returns what is wrong, if anything. The page then keeps what it last showed.
async function refresh() {
  const text = await (await fetch(location.href)).text();
  const fresh = new DOMParser().parseFromString(text, "text/html");
  const message = fresh.getElementById("message")?.textContent;
  if (document.getElementById("error")) {
    if (message === undefined) location.reload();
    return null;
  }
  if (message !== undefined) return message;
  if (getSelection().type !== "Range") {
    for (const part of fresh.querySelectorAll("[data-live]")) patch(document.getElementById(part.id), part);
  }
  return null;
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
    const problem = await refresh().catch(() => "The viewer cannot be reached.");
    const notice = document.getElementById("notice");
    const text = problem ? `${problem} This page may be out of date.` : "";
    if (notice.textContent !== text) notice.textContent = text;
    notice.hidden = !problem;
    if (!focused.isConnected && document.activeElement === document.body) {
      const same = (link) => link.getAttribute("href") === focused.getAttribute("href");
      [...document.querySelectorAll("#content a")].find(same)?.focus({ preventScroll: true });
    }
  }
  // A page that is slow to render is fetched less often, so that an open tab does not keep the store busy.
  setTimeout(refreshLoop, Math.max(REFRESH_MS, 10 * (performance.now() - startedAt)));
}

setTimeout(refreshLoop, REFRESH_MS);
