// Steps through the dates of the displayed map.
import { createElement, getElement } from "./dom.js";
import { formatDate, formatDateTime } from "./format.js";
import { showMap } from "./session.js";
import { on, state } from "./state.js";

const select = getElement("date");

function drawDates() {
  const series = state.map?.series ?? [];
  getElement("dates").hidden = series.length < 2;
  const hasRepeatedDay = new Set(series.map((entry) => formatDate(entry.captured_at))).size < series.length;
  const formatEntry = ({ captured_at: capturedAt, title }) => {
    if (!capturedAt) return title;
    return hasRepeatedDay ? formatDateTime(capturedAt) : formatDate(capturedAt);
  };
  select.replaceChildren(...series.map((entry) => createElement("option", { value: entry.id }, formatEntry(entry))));
  select.value = state.map?.id;
  // Not `disabled`, which would take the keyboard's focus away.
  getElement("previous-date").ariaDisabled = select.selectedIndex <= 0;
  getElement("next-date").ariaDisabled = select.selectedIndex >= series.length - 1;
}

/** Show the date at `index`. The control keeps naming the displayed date until the other has loaded. */
function showDate(index) {
  const entry = state.map.series[index];
  select.value = state.map.id;
  if (entry) showMap(entry.id);
}

on("map", drawDates);
select.onchange = () => showDate(select.selectedIndex);
getElement("previous-date").onclick = () => showDate(select.selectedIndex - 1);
getElement("next-date").onclick = () => showDate(select.selectedIndex + 1);
