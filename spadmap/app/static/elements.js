// Builders for the elements that all panels use. Text is always set as text, never as markup.

import { createElement } from "../viewer/api.js";

const renderedKeys = new WeakMap();

export const createHint = (...children) => createElement("p", { className: "hint" }, ...children);
export const createRow = (...children) => createElement("div", { className: "row" }, ...children);
export const createStack = (...children) => createElement("div", { className: "stack" }, ...children);
export const createCard = (...children) => createElement("section", { className: "card stack" }, ...children);
export const createHeading = (text) => createElement("h3", {}, text);
export const createBadge = (text, level = "") => createElement("span", { className: `badge ${level}` }, text);
export const createAlert = (text = "") => createElement("p", { className: "app-alert", role: "alert" }, text);

export function createButton(label, onclick, style = "", properties = {}) {
  return createElement("button", { type: "button", className: `button ${style}`, onclick, ...properties }, label);
}

export function createDisclosure(label, ...children) {
  const summary = createElement("summary", {}, label);
  return createElement("details", { className: "app-disclosure" }, summary, createStack(...children));
}

export function createNotes(notes) {
  return createElement("ul", { className: "app-notes hint" }, ...notes.map((note) => createElement("li", {}, note)));
}

/** Return a <progress> element. It is indeterminate if `fraction` is null. */
export function createProgress(fraction) {
  const progress = createElement("progress", { max: 1 });
  setProgress(progress, fraction);
  return progress;
}

export function setProgress(progress, fraction) {
  if (fraction === null) progress.removeAttribute("value");
  else progress.value = fraction;
}

/** Replace the children of `element` by `build()` if `data` has changed, so that polling disturbs no tap or focus. */
export function renderOnChange(element, data, build) {
  const key = JSON.stringify(data);
  if (renderedKeys.get(element) === key) return;
  renderedKeys.set(element, key);
  element.replaceChildren(...build().filter(Boolean));
}
