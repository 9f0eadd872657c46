// The header: which map is displayed, and the state of its source.
import { createElement, getElement, setText } from "./dom.js";
import { formatCount, formatDateTime } from "./format.js";
import { showPanel } from "./panels.js";
import { on, state } from "./state.js";
import { createVerdictBadge } from "./verdict.js";

const LEVEL_ORDER = ["error", "caution", "ok", "info"]; // the worst is first, since a phone shows only the first few

let sourceTitle = "";

function drawHeading() {
  const { map } = state;
  const title = map?.title ?? sourceTitle;
  setText("title", title);
  getElement("title").title = title;
  document.title = `${title} – spadmap`;
  setText("subtitle", map ? [map.group, formatDateTime(map.captured_at)].filter(Boolean).join(" · ") : "");
  getElement("verdict-button").hidden = !map;
  if (map) getElement("verdict-button").replaceChildren(createVerdictBadge(map.verdict));
}

function drawStatuses(statuses) {
  const sorted = statuses.toSorted(
    (first, second) => LEVEL_ORDER.indexOf(first.level) - LEVEL_ORDER.indexOf(second.level),
  );
  const items = sorted.map(({ text, level }) => createElement("span", { className: `status ${level}` }, text));
  getElement("statuses").replaceChildren(...items);
}

function drawProblems(problems) {
  const list = getElement("problem-list");
  getElement("problems").hidden = !problems.length;
  setText(
    "problem-summary",
    problems.length > 1 ? `${formatCount(problems.length, "problem")}: ${problems[0]}` : (problems[0] ?? ""),
  );
  if (problems.join("") === list.textContent) return; // keeps the user's text selection
  list.replaceChildren(...problems.map((text) => createElement("li", {}, text)));
}

on("map", drawHeading);
on("source", ({ title, statuses, problems }) => {
  if (title !== sourceTitle) {
    sourceTitle = title;
    drawHeading();
  }
  drawStatuses(statuses);
  drawProblems(problems);
});
on("source-error", (error) => drawStatuses([{ text: `${error.message} This page is stale.`, level: "error" }]));
getElement("verdict-button").onclick = () => showPanel("overview");
