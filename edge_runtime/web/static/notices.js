// Short messages over the map.
import { createElement, getElement } from "./dom.js";

const DEFAULT_DURATION_MS = 7000;

const noticesByKey = new Map();

/**
 * Show `text` for `duration` milliseconds, or until it is dismissed if that is 0. Return a function that dismisses it.
 * It replaces the notice with the same `key`. `action` adds a button: { label, onClick }.
 */
export function showNotice(text, { level = "info", action, key = text, duration = DEFAULT_DURATION_MS } = {}) {
  const dismiss = () => {
    notice.remove();
    if (noticesByKey.get(key) === notice) noticesByKey.delete(key);
  };
  const runAction = () => {
    dismiss();
    action.onClick();
  };
  const notice = createElement(
    "div",
    { className: `notice ${level}`, role: level === "error" ? "alert" : "status" },
    createElement("p", {}, text),
    action && createElement("button", { className: "button", onclick: runAction }, action.label),
    createElement("button", { className: "icon close", ariaLabel: "Dismiss", onclick: dismiss }),
  );
  noticesByKey.get(key)?.remove();
  noticesByKey.set(key, notice);
  getElement("notices").append(notice);
  if (duration) setTimeout(dismiss, duration);
  return dismiss;
}
