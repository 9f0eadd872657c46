// The table of the zones, linked both ways with the selection. Only the rows in view exist as elements.
import { createElement } from "./dom.js";
import { capitalise, formatCount, formatPlural } from "./format.js";
import { addPanel, setPanelTitle } from "./panels.js";
import { showZone } from "./selection.js";
import { on, state } from "./state.js";
import { formatCell, listColumns, sortZones } from "./table_columns.js";

const ROW_HEIGHT = 44; // pixels, as --target in the stylesheet
const EXTRA_ROW_COUNT = 6; // above and below the view
const DEFAULT_SORT = { name: "mean", direction: 1 };

const search = createElement("input", {
  id: "zone-search",
  type: "search",
  ariaLabel: "Search the table",
  oninput: applySearch,
});
const countLabel = createElement("span", { id: "zone-count", className: "hint", role: "status" });
const toolbar = createElement("div", { className: "toolbar" }, search, countLabel);
const head = createElement("thead");
const body = createElement("tbody");
const table = createElement(
  "table",
  { id: "zone-table", role: "grid", ariaLabel: "Zones", tabIndex: 0, onkeydown: handleKey },
  head,
  body,
);
const sortHint = createElement("p", { id: "zone-sort", className: "hint" }); // a touch screen shows no tooltips
const content = createElement("div", {}, table);
const viewport = createElement("div", { id: "zone-viewport", onscroll: drawRows }, content);
const emptyHint = createElement("p", { className: "hint" }, "This map has no plots, trees or leaves.");

let columns = [];
let sort = DEFAULT_SORT;
let sortedZones = [];
let listedZones = [];
let rowsByZone = new Map();
let revealedId;
let revealedMark;

function createHeading(column) {
  const isSorted = column.name === sort.name;
  const onclick = () => {
    sort = { name: column.name, direction: isSorted ? -sort.direction : column.worstDirection };
    drawTable();
    viewport.scrollTop = 0;
    head.querySelector("[aria-sort] button").focus();
  };
  const button = createElement("button", { onclick, title: column.description }, column.title);
  const ariaSort = isSorted ? { 1: "ascending", "-1": "descending" }[sort.direction] : undefined;
  const heading = createElement("th", { scope: "col", className: column.isText ? "text" : "", ariaSort }, button);
  heading.style.width = `${column.width}rem`;
  return heading;
}

function createRow(zone) {
  const cells = columns.map((column) => {
    const className = column.isText ? "text" : column.isAlarming?.(zone) ? "alarming" : "";
    return createElement("td", { className }, formatCell(zone, column));
  });
  return createElement("tr", { onclick: () => showZone(zone) }, cells);
}

/** Make `rows` the table's rows, without moving those that stay: that would restyle them, and cancel a click. */
function replaceRows(rows) {
  for (const row of [...body.rows]) {
    if (!rows.includes(row)) row.remove();
  }
  rows.forEach((row, index) => {
    if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
  });
}

function drawRows() {
  const start = Math.max(Math.floor(viewport.scrollTop / ROW_HEIGHT) - EXTRA_ROW_COUNT, 0);
  const count = Math.ceil(viewport.clientHeight / ROW_HEIGHT) + 2 * EXTRA_ROW_COUNT;
  const zones = listedZones.slice(start, start + count);
  rowsByZone = new Map(zones.map((zone) => [zone, rowsByZone.get(zone) ?? createRow(zone)]));
  zones.forEach((zone, offset) => {
    const properties = { ariaRowIndex: start + offset + 2, ariaSelected: zone === state.selectedZone };
    Object.assign(rowsByZone.get(zone), properties);
  });
  replaceRows([...rowsByZone.values()]);
  content.style.paddingTop = `${start * ROW_HEIGHT}px`;
  table.ariaActiveDescendantElement = rowsByZone.get(state.selectedZone) ?? null;
}

function filterZones() {
  const text = search.value.trim().toLowerCase();
  const isMatch = (zone) => `${state.zoneNoun} ${zone.id}\n${zone.note ?? ""}`.toLowerCase().includes(text);
  listedZones = text ? sortedZones.filter(isMatch) : sortedZones;
  const total = formatCount(sortedZones.length, state.zoneNoun);
  countLabel.textContent = text ? `${listedZones.length.toLocaleString("en")} of ${total}` : total;
  table.ariaRowCount = listedZones.length + 1;
  content.style.height = `${(listedZones.length + 1) * ROW_HEIGHT}px`;
  drawRows();
}

function applySearch() {
  viewport.scrollTop = 0;
  filterZones();
}

function drawTable() {
  const { zones, zoneNoun } = state;
  setPanelTitle("table", zones.length ? capitalise(formatPlural(zoneNoun)) : "Table");
  emptyHint.hidden = zones.length > 0;
  toolbar.hidden = !zones.length;
  viewport.hidden = !zones.length;
  search.placeholder = `Find a ${zoneNoun}`;
  columns = zones.length ? listColumns(state) : [];
  const findColumn = () => columns.find(({ name }) => name === sort.name);
  if (!findColumn()) sort = DEFAULT_SORT;
  sortHint.textContent = findColumn()?.description ?? "";
  sortHint.hidden = sort === DEFAULT_SORT || !sortHint.textContent;
  sortedZones = zones.length ? sortZones(zones, findColumn(), sort.direction) : [];
  rowsByZone = new Map();
  head.replaceChildren(createElement("tr", {}, columns.map(createHeading)));
  filterZones();
}

/** Scroll the selected zone's row into view, and clear a search that hides it. */
function revealSelectedRow() {
  if (state.selectedZone && !listedZones.includes(state.selectedZone)) {
    search.value = "";
    filterZones();
  }
  const index = listedZones.indexOf(state.selectedZone);
  const top = index * ROW_HEIGHT; // the heading covers one row's height
  if (index >= 0)
    viewport.scrollTop = Math.min(Math.max(viewport.scrollTop, top + 2 * ROW_HEIGHT - viewport.clientHeight), top);
  drawRows();
}

/** Reveal a newly selected zone. A new version of the map selects the same id again, and must not scroll the table. */
function handleSelection(zone) {
  if (zone?.id === revealedId && state.mark === revealedMark && !table.contains(document.activeElement)) drawRows();
  else revealSelectedRow();
  revealedId = zone?.id;
  revealedMark = state.mark;
}

function handleKey(event) {
  const pageSize = Math.floor(viewport.clientHeight / ROW_HEIGHT) - 1;
  const steps = { ArrowDown: 1, ArrowUp: -1, PageDown: pageSize, PageUp: -pageSize, Home: -Infinity, End: Infinity };
  if (!(event.key in steps) || !listedZones.length) return;
  event.preventDefault();
  const index = listedZones.indexOf(state.selectedZone) + steps[event.key];
  showZone(listedZones[Math.min(Math.max(index, 0), listedZones.length - 1)]);
}

addPanel({ id: "table", title: "Table", order: 20 }).append(toolbar, sortHint, viewport, emptyHint);
on("zones", drawTable);
on("select", handleSelection);
new ResizeObserver(revealSelectedRow).observe(viewport);
drawTable();
