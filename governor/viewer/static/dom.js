// Every element is made here. Children that are strings become text, so nothing from a run is read as markup.
"use strict";

// h("a.chip.quiet", {href}, "text", child, [more]). Children that are null, false or "" are left out.
function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = ["svg", "path"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

function classes(always, optional) {
  return [always, ...Object.keys(optional).filter((name) => optional[name])].join(" ");
}
