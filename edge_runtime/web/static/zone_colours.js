// Colours whole zones by their mean or by their change, instead of showing the map's pixels.
import { getElement } from "./dom.js";
import { emit, on, state } from "./state.js";

const CHANGE_PERCENTILE = 0.98; // of the magnitudes of the changes, which sets the ends of the scale
const MIN_CHANGE_FRACTION = 0.1; // of the map's mean, so that noise alone does not get the strongest colours
const MIN_RANK_CHANGE = 25; // likewise, for a change in percentiles

const select = getElement("colouring");
let preferredMode = "pixels";

/** Null while pixels are shown. Otherwise the `mode`, the scale's `low`, `high` and `colours`, and `getColour(zone)`. */
export let colouring = null;

function pickColour(value, { low, high, colours }) {
  const fraction = Math.min(Math.max((value - low) / (high - low || 1), 0), 1);
  return colours[Math.round(fraction * (colours.length - 1))];
}

function buildMeanColouring({ legend }) {
  const getColour = (zone) => {
    if (zone.mean == null) return null;
    return zone.paler_than == null ? pickColour(zone.mean, legend) : legend.paler_colour;
  };
  return { ...legend, mode: "mean", getColour };
}

function buildChangeColouring({ legend, summary }) {
  const changes = state.zones.filter((zone) => zone.change != null).map((zone) => Math.abs(zone.change));
  const typicalMaximum = Float64Array.from(changes).sort()[Math.floor(CHANGE_PERCENTILE * changes.length)];
  const high = Math.max(
    typicalMaximum,
    state.changeUnit ? MIN_RANK_CHANGE : MIN_CHANGE_FRACTION * Math.abs(summary.mean),
  );
  const scale = { low: -high, high, colours: legend.change_colours };
  const getColour = (zone) => {
    if (zone.marked === "lost") return legend.lost_colour;
    return zone.change == null ? null : pickColour(zone.change, scale);
  };
  return { ...scale, mode: "change", getColour };
}

/** Apply the preferred mode if the displayed map has the values for it. It is remembered for a date that has them. */
export function updateColouring() {
  const builders = { mean: buildMeanColouring, change: buildChangeColouring };
  const isAvailable = (mode) => state.zones.some((zone) => zone.centre && zone[mode] != null);
  for (const option of select.options) option.disabled = option.value !== "pixels" && !isAvailable(option.value);
  select.value = isAvailable(preferredMode) ? preferredMode : "pixels";
  getElement("colouring-option").hidden = !isAvailable("mean");
  colouring = builders[select.value]?.(state.map) ?? null;
  emit("colouring");
}

/** Set the mode: "pixels", "mean" or "change". */
export function setColouring(mode) {
  preferredMode = mode;
  updateColouring();
}

select.onchange = () => setColouring(select.value);
on("zones", updateColouring);
