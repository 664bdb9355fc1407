// The keys, menus, rows and copy buttons of the list pages. All else is links and forms.
"use strict";

function moveBy(offset) {
  const links = [...document.querySelectorAll(".primary")];
  const row = document.activeElement.closest("tr, article");
  const at = links.findIndex((link) => row?.contains(link));
  links[at < 0 ? 0 : at + offset]?.focus();
}

function closeMenu() {
  const menu = document.querySelector(".menu[open]");
  if (menu?.contains(document.activeElement)) menu.querySelector("summary").focus();
  else if (!menu) document.activeElement.blur();
  menu?.removeAttribute("open");
}

const KEYS = {
  "/": () => document.querySelector(".search input")?.focus(),
  j: () => moveBy(1),
  k: () => moveBy(-1),
  n: () => document.querySelector("[rel=next]")?.click(),
  p: () => document.querySelector("[rel=prev]")?.click(),
};

addEventListener("keydown", (event) => {
  if (event.key === "Escape") return closeMenu();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  if (event.key in KEYS) {
    event.preventDefault();
    KEYS[event.key]();
  }
});

addEventListener("click", async ({ target }) => {
  if (!target.closest(".menu")) document.querySelector(".menu[open]")?.removeAttribute("open");
  if (!target.closest("a[href], button, pre") && getSelection().type !== "Range") target.closest("tr")?.querySelector(".primary")?.click();
  if (target.matches("[data-copy]")) {
    await navigator.clipboard.writeText(target.previousElementSibling.textContent);
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  }
});

// A form adds its filled fields to the address in its action. Hidden fields would alter a value's line breaks.
addEventListener("submit", (event) => {
  event.preventDefault();
  const url = new URL(event.target.action);
  for (const [name, value] of new FormData(event.target)) if (value) url.searchParams.append(name, value);
  location.assign(url);
});
