// Shows a prescription's preview: its polygons and their legend, its total, and its table.

import { L, createElement, toLatLng } from "../viewer/api.js";
import { createDisclosure, createHint, createNotes } from "./elements.js";

const MAX_GROUP_COUNT = 9; // the most classes that a user can give; a rule's many rates are grouped
const INTERVAL_COUNT = 4;
const TERMINAL_NOTE =
  "No terminal has loaded these files yet, so check the rates and the unit on yours before you spread.";
const FALLBACK_COLOUR = "#9e9e9e";

/** Return `value` with as many decimals as give `total` three significant digits, so that a column lines up. */
function formatPart(value, total) {
  const decimalCount = total > 0 ? Math.max(0, 2 - Math.floor(Math.log10(total))) : 0;
  return value.toLocaleString("en", { minimumFractionDigits: decimalCount, maximumFractionDigits: decimalCount });
}

const formatAmount = (value) => formatPart(value, value);

/** Return a colour from pale blue at 0 to dark violet at 1. The map of chlorophyll uses neither. */
const computeColour = (fraction) => `oklch(${93 - 60 * fraction}% ${0.03 + 0.1 * fraction} ${235 + 65 * fraction})`;

/** Return the rows of the table, {label, colour, classes}, from the highest rate to the lowest, and then the fallback. */
function groupClasses(preview) {
  const classes = preview.classes.filter((rateClass) => !rateClass.is_fallback);
  const high = classes[0]?.rate;
  const low = classes.at(-1)?.rate;
  const getKey = ({ rate }) => {
    const isSeparate = classes.length <= MAX_GROUP_COUNT || rate === high || rate === low;
    return isSeparate ? rate : `interval ${Math.floor((INTERVAL_COUNT * (rate - low)) / (high - low))}`;
  };
  const groups = [...Map.groupBy(classes, getKey).values()].map((members) => {
    const rates = [...new Set([members.at(-1).rate, members[0].rate])];
    const fraction = high > low ? ((rates[0] + rates.at(-1)) / 2 - low) / (high - low) : 0.5;
    return { label: rates.join(" to "), colour: computeColour(fraction), classes: members };
  });
  const fallback = preview.classes.filter((rateClass) => rateClass.is_fallback);
  return [
    ...groups,
    ...fallback.map((member) => ({ label: `${member.rate} (fallback)`, colour: FALLBACK_COLOUR, classes: [member] })),
  ];
}

/** Return a layer of the polygons of `preview`. */
export function createRateLayer(preview, renderer) {
  const getKey = ({ rate, is_fallback }) => `${rate} ${is_fallback}`;
  const polygonsByClass = Map.groupBy(preview.polygons, getKey);
  const layers = groupClasses(preview).map(({ colour, classes }) => {
    const polygons = classes.flatMap((rateClass) => polygonsByClass.get(getKey(rateClass)) ?? []);
    const latLngs = polygons.map(({ rings }) => rings.map((ring) => ring.map(toLatLng)));
    return L.polygon(latLngs, {
      renderer,
      fillColor: colour,
      fillOpacity: 0.92,
      stroke: false,
      smoothFactor: 0,
      interactive: false,
    });
  });
  return L.layerGroup(layers);
}

/** Return the keys of the map's legend. */
export function createRateKeys(preview) {
  const keys = groupClasses(preview).map(({ label, colour }) => createElement("span", {}, createSwatch(colour), label));
  return [createElement("strong", {}, preview.unit), ...keys];
}

function createSwatch(colour) {
  const swatch = createElement("span", { className: "app-swatch" });
  swatch.style.background = colour;
  return swatch;
}

const sumHectares = (classes) => classes.reduce((sum, { hectares }) => sum + hectares, 0);
const getProductUnit = (preview) => preview.unit.split("/")[0];

export function createRateTotal(preview) {
  const total = createElement(
    "span",
    { className: "figure" },
    `${formatAmount(preview.total)} ${getProductUnit(preview)}`,
  );
  const hectares = sumHectares(preview.classes);
  return createElement(
    "div",
    { id: "rate-total" },
    total,
    createHint(`on ${formatAmount(hectares)} ha, mean ${formatAmount(preview.total / hectares)} ${preview.unit}`),
  );
}

/** Return the table of areas and amounts, and the notes. */
export function createRateDetails(preview) {
  const createRow = (tag, ...cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  const totalHectares = sumHectares(preview.classes);
  const rows = groupClasses(preview).map(({ label, colour, classes }) => {
    const amount = classes.reduce((sum, { rate, hectares }) => sum + rate * hectares, 0);
    return createRow(
      "td",
      [createSwatch(colour), label],
      formatPart(sumHectares(classes), totalHectares),
      formatPart(amount, preview.total),
    );
  });
  const header = createElement(
    "thead",
    {},
    createRow("th", `Rate, ${preview.unit}`, "Area, ha", `Product, ${getProductUnit(preview)}`),
  );
  return [
    createElement(
      "table",
      { id: "rate-table", className: "data app-rates" },
      header,
      createElement("tbody", {}, ...rows),
    ),
    createNotes([...preview.notes, TERMINAL_NOTE]),
    createDisclosure("By block", createNotes(preview.blocks)),
  ];
}
