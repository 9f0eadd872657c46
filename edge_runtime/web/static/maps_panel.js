// The panel "Maps": the searchable list of all maps of the source.
import { createElement } from "./dom.js";
import { formatDateTime, formatNumber } from "./format.js";
import { addPanel } from "./panels.js";
import { request } from "./requests.js";
import { showMap } from "./session.js";
import { emit, on, state } from "./state.js";
import { createVerdictBadge } from "./verdict.js";

const PAGE_SIZE = 50;
const LIST_TIMEOUT_MS = 60000; // a search opens every map once

const search = createElement("input", {
  id: "map-search",
  type: "search",
  placeholder: "Find by name, device or date",
  ariaLabel: "Find a map",
  oninput: () => loadMaps(PAGE_SIZE),
});
const list = createElement("ul", { id: "map-list", className: "list" });
const message = createElement("p", { className: "hint", role: "status" });
const moreButton = createElement("button", { className: "button wide", hidden: true }, "Show older maps");
const panel = addPanel({ id: "maps", title: "Maps", order: 90, onShow: () => loadMaps(requestedCount) });

let requestedCount = PAGE_SIZE;
let listRequest = new AbortController();
let renderedJson;

function createMapItem(entry) {
  const details = [entry.group, formatDateTime(entry.captured_at)].filter(Boolean).join(" · ");
  const name = createElement(
    "span",
    { className: "name" },
    createElement("strong", {}, entry.title),
    createElement("span", { className: "hint" }, details),
  );
  const onclick = () => {
    emit("reveal");
    showMap(entry.id);
  };
  const mean = entry.ranking ? "" : formatNumber(entry.mean);
  return createElement(
    "li",
    {},
    createElement("button", { onclick, value: entry.id }, name, mean, createVerdictBadge(entry.verdict)),
  );
}

function markDisplayedMap() {
  for (const button of list.querySelectorAll("button")) button.ariaCurrent = button.value === state.map?.id;
}

async function loadMaps(count) {
  requestedCount = count;
  listRequest.abort();
  if (panel.hidden) return;
  listRequest = new AbortController();
  const { signal } = listRequest;
  const query = { count, search: search.value, utc_offset: -new Date().getTimezoneOffset() };
  try {
    const { maps, has_more: hasMore } = await request("viewer/maps", { query, signal, timeout: LIST_TIMEOUT_MS });
    if (signal.aborted) return;
    if (JSON.stringify(maps) !== renderedJson) list.replaceChildren(...maps.map(createMapItem));
    renderedJson = JSON.stringify(maps);
    moreButton.hidden = !hasMore;
    message.textContent = maps.length ? "" : "No map was found.";
    markDisplayedMap();
  } catch (error) {
    if (!signal.aborted) message.textContent = `The list could not be loaded: ${error.message}`;
  }
}

panel.append(search, message, list, moreButton);
moreButton.onclick = () => loadMaps(requestedCount + PAGE_SIZE);
on("change", () => loadMaps(requestedCount));
on("connection", (isOnline) => isOnline && loadMaps(requestedCount));
on("map", markDisplayedMap);
