// The panel "Overview": the mean, the verdict, the lowest zones and the downloads of the displayed map.
import { createElement } from "./dom.js";
import * as format from "./format.js";
import { addPanel } from "./panels.js";
import { buildUrl } from "./requests.js";
import { showZone } from "./selection.js";
import { emit, on, state } from "./state.js";
import { VERDICTS } from "./verdict.js";
import { setColouring } from "./zone_colours.js";
import { getChangeRank, getZoneRank } from "./zones.js";

const LISTED_ZONE_COUNT = 5;
const MIN_UNJUDGED_FRACTION = 0.01;
const MIN_PALER_FRACTION = 0.001; // less would be shown as 0.0 %

const panel = addPanel({ id: "overview", title: "Overview", order: 10 });
const isUsable = ({ verdict }) => verdict === "ok" || verdict === "caution";

function createSection(title, ...children) {
  return createElement("section", {}, createElement("h2", {}, title), ...children);
}

function createMeanSection(summary) {
  if (summary.mean === null) return null;
  const createHint = (text) => createElement("p", { className: "hint" }, text);
  if (summary.ranking) {
    const text = "Compare plants within this map only. Its values have no unit, and are not meter readings.";
    return createSection(
      format.capitalise(summary.label),
      createElement("p", { id: "mean", className: "figure" }, "A ranking"),
      createHint(text),
    );
  }
  const [mean, low, high] = [summary.mean, summary.p02, summary.p98].map((value) =>
    format.formatEstimate(value, summary),
  );
  const hasInterval = Boolean(summary.uncertainty) && isUsable(summary);
  const halfWidth =
    hasInterval && createElement("small", {}, ` ± ${format.formatEstimate(summary.uncertainty, summary)}`);
  const palerThan = summary.paler >= MIN_PALER_FRACTION && format.formatEstimate(summary.paler_than, summary);
  // Under `paler_than`, estimates are only ranks.
  const lowText = palerThan && summary.p02 < summary.paler_than ? `under ${palerThan}` : low;
  return createSection(
    `Mean ${summary.label}`,
    createElement("p", { id: "mean", className: "figure" }, mean, halfWidth),
    createHint(`Most plants range from ${lowText} to ${high}.${hasInterval ? " ± is the 90 % interval." : ""}`),
    palerThan && createHint(`${(100 * summary.paler).toFixed(1)} % are paler than the readings, in orange and red.`),
  );
}

function createVerdictCard({ verdict, notes, summary, is_single_frame: isSingleFrame }) {
  const unjudgedFraction = summary.outside_domain - summary.paler;
  const sentences = [
    isSingleFrame && "This is a single frame. Its position is uncorrected, and can be metres from the field map's.",
    unjudgedFraction >= MIN_UNJUDGED_FRACTION &&
      `${format.formatPercentage(unjudgedFraction)} of the leaf area, in grey, is unlike the plants that the model knows.`,
    ...notes,
  ];
  const createList = (id, texts) =>
    createElement(
      "ul",
      { id, className: "notes" },
      texts.map((text) => createElement("li", {}, format.capitalise(text))),
    );
  // Without a plain sentence, only the technical notes say why the verdict is not "ok".
  const open = panel.querySelector("details")?.open || (verdict !== "ok" && !notes.length);
  const heading = createElement("summary", {}, "Technical notes");
  return createElement(
    "section",
    { id: "verdict", className: `card verdict ${verdict}` },
    createElement("h2", {}, VERDICTS[verdict].title),
    createElement("p", {}, VERDICTS[verdict].text),
    createList("notes", sentences.filter(Boolean)),
    summary.notes.length > 0 &&
      createElement("details", { open }, heading, createList("technical-notes", summary.notes)),
  );
}

/** Return a list of the first of `zones` by `getRank`. Each item selects its zone, and gives `describe(zone)`. */
function createZoneList(id, zones, getRank, describe) {
  const firstZones = zones.toSorted((first, second) => getRank(first) - getRank(second)).slice(0, LISTED_ZONE_COUNT);
  const items = firstZones.map((zone) => {
    const name = createElement("span", { className: "name" }, `${format.capitalise(state.zoneNoun)} ${zone.id}`);
    const value = createElement("strong", {}, describe(zone));
    return createElement("li", {}, createElement("button", { onclick: () => showZone(zone) }, name, value));
  });
  return createElement("ul", { id, className: "list zone-list" }, items);
}

function createLowestSection(summary) {
  const zones = state.zones.filter((zone) => getZoneRank(zone) !== null);
  if (zones.length < 2 || !isUsable(summary)) return null;
  const list = createZoneList("lowest", zones, getZoneRank, (zone) => format.formatZoneValue(zone, summary));
  const unknownCount = state.zones.length - zones.length;
  const hint = `No value for ${format.formatCount(unknownCount, state.zoneNoun)}. The end of the table says why.`;
  const title = `Lowest of ${format.formatCount(state.zones.length, state.zoneNoun)}`;
  return createSection(title, list, unknownCount > 0 && createElement("p", { className: "hint" }, hint));
}

function createFallenSection(summary) {
  const zones = state.zones.filter(({ marked }) => marked === "fell" || marked === "lost");
  if (!zones.length || !isUsable(summary)) return null;
  const onclick = () => {
    emit("reveal");
    setColouring("change");
  };
  return createSection(
    `Clearly worse since the previous date: ${format.formatCount(zones.length, state.zoneNoun)}`,
    createZoneList("fallen", zones, getChangeRank, (zone) => format.formatZoneChange(zone, summary, state.changeUnit)),
    createElement("button", { className: "button", onclick }, "Colour the map by change"),
  );
}

function createDownloadSection({ id, downloads }) {
  const links = downloads.map(({ label, name }) => {
    const href = buildUrl("viewer/download", { id, label });
    return createElement("a", { className: "button download", href, download: name }, label);
  });
  return links.length > 0 && createSection("Downloads", createElement("div", { className: "row" }, links));
}

function createDetails({ summary, pixel_size: pixelSize, is_georeferenced: isGeoreferenced }) {
  const facts = {
    Source: summary.source,
    Calibration: summary.calibration,
    Position: isGeoreferenced ? summary.placement : "none",
    "Plant cover": format.formatPercentage(summary.cover),
    "Pixel size": pixelSize && format.formatDistance(pixelSize),
    Detail: summary.reduction > 1 && `shown ${summary.reduction} times coarser than it was mapped`,
  };
  const items = Object.entries(facts)
    .filter(([, text]) => text)
    .flatMap(([name, text]) => [createElement("dt", {}, name), createElement("dd", {}, text)]);
  return createSection("Details", createElement("dl", { id: "facts" }, items));
}

function drawOverview() {
  const { map } = state;
  if (!map) {
    panel.replaceChildren(createElement("p", { className: "hint" }, "No map is displayed."));
    return;
  }
  const sections = [
    createMeanSection(map.summary),
    createVerdictCard(map),
    createFallenSection(map.summary),
    createLowestSection(map.summary),
    createDownloadSection(map),
    createDetails(map),
  ];
  panel.replaceChildren(...sections.filter(Boolean));
}

on("zones", drawOverview);
drawOverview();
