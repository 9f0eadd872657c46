// The tabs beside the map. On a phone, they are a sheet that is closed, half open or fully open.
import { createElement, getElement } from "./dom.js";
import { updateMapSize } from "./leaflet_map.js";
import { emit, on } from "./state.js";

const KEY_STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

const panels = [];
let activePanel = null;

const getSheet = () => document.body.dataset.sheet;

/** Set the sheet to "closed", "half" or "full". A large screen always shows the panel. */
export function setSheet(size) {
  document.body.dataset.sheet = size;
  getElement("sheet-toggle").ariaLabel = size === "full" ? "Close the panel" : "Enlarge the panel";
  updateMapSize();
}

/** Add a tab, and return the element of its content. Tabs are sorted by `order`. */
export function addPanel({ id, title, order = 50, onShow, onHide }) {
  const element = createElement("section", {
    id: `panel-${id}`,
    className: "panel",
    role: "tabpanel",
    hidden: true,
    "aria-labelledby": `tab-${id}`,
  });
  const tabProperties = {
    id: `tab-${id}`,
    role: "tab",
    tabIndex: -1,
    ariaSelected: false,
    "aria-controls": element.id,
  };
  const tab = createElement("button", tabProperties, title);
  const panel = { id, order, element, tab, onShow, onHide };
  tab.onclick = () => {
    const shouldClose = panel === activePanel && getSheet() !== "closed";
    showPanel(id);
    if (shouldClose) setSheet("closed");
  };
  panels.push(panel);
  panels.sort((first, second) => first.order - second.order);
  getElement("tabs").replaceChildren(...panels.map(({ tab }) => tab));
  getElement("panels").append(element);
  if (!activePanel) activatePanel(panel);
  return element;
}

function activatePanel(panel) {
  if (panel === activePanel) return;
  const previousPanel = activePanel;
  activePanel = panel;
  for (const { element, tab } of panels) {
    element.hidden = element !== panel.element;
    tab.ariaSelected = !element.hidden;
    tab.tabIndex = element.hidden ? -1 : 0;
  }
  previousPanel?.onHide?.();
  panel.onShow?.();
  emit("panel", panel.id);
}

export function showPanel(id) {
  const panel = panels.find((candidate) => candidate.id === id);
  if (getSheet() === "closed") setSheet("half");
  activatePanel(panel);
  panel.tab.scrollIntoView({ block: "nearest", inline: "center" });
}

/** Rename the tab `id`. */
export function setPanelTitle(id, title) {
  getElement(`tab-${id}`).textContent = title;
}

getElement("tabs").onkeydown = (event) => {
  if (!(event.key in KEY_STEPS)) return;
  event.preventDefault();
  const panel = panels.at((panels.indexOf(activePanel) + KEY_STEPS[event.key]) % panels.length);
  showPanel(panel.id);
  panel.tab.focus();
};
getElement("sheet-toggle").onclick = () => setSheet({ closed: "half", half: "full", full: "closed" }[getSheet()]);
on("reveal", () => {
  if (getSheet() === "full") setSheet("half");
});
