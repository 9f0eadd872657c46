// The legend, the scale bar and the north arrow.
import { createElement, getElement, setText } from "./dom.js";
import { formatChange, formatDistance, formatEstimate } from "./format.js";
import { map } from "./leaflet_map.js";
import { getOverlayColour } from "./map_layers.js";
import { on, state } from "./state.js";
import { colouring } from "./zone_colours.js";

const MAX_SCALE_BAR_PIXELS = 110;

function createKey(label, colour, className) {
  const swatch = createElement("span", { className });
  swatch.style.color = colour;
  return createElement("li", {}, swatch, label);
}

/** Return the `title`, the labels of the `low` and `high` ends, the `colours` and the `keys` of the scale in use. */
function describeScale({ legend, summary }) {
  if (colouring?.mode === "change") {
    const [low, high] = [colouring.low, colouring.high].map((end) => formatChange(end, summary, state.changeUnit));
    const hasLostPlants = state.zones.some(({ marked }) => marked === "lost");
    const keys = hasLostPlants ? [{ label: "lost plants", colour: legend.lost_colour }] : [];
    return { title: `change in ${state.changeUnit || summary.label}`, low, high, colours: colouring.colours, keys };
  }
  const ends = [legend.low, legend.high].map((end) => formatEstimate(end, summary));
  const [low, high] = summary.ranking ? ["lower", "higher"] : ends;
  return { ...legend, title: legend.is_shared ? `${summary.label}, all dates` : summary.label, low, high };
}

function drawLegend() {
  getElement("tools").hidden = !state.map;
  getElement("north").hidden = !state.map?.is_georeferenced;
  getElement("legend").hidden = !state.map?.summary.pixels;
  if (!state.map) return;
  const { title, low, high, colours, keys } = describeScale(state.map);
  getElement("legend-bar").style.background = `linear-gradient(to right, ${colours})`;
  setText("legend-title", title);
  setText("legend-low", low);
  setText("legend-high", high);
  getElement("legend-keys").replaceChildren(
    ...keys.map(({ label, colour }) => createKey(label, colour, "swatch")),
    ...state.map.overlays.map(({ label }, index) => createKey(label, getOverlayColour(index), "swatch outlined")),
  );
}

function drawScaleBar() {
  if (!state.map?.pixel_size) {
    setText("scale", "");
    return;
  }
  const metresPerScreenPixel = state.map.pixel_size * 2 ** (state.map.native_zoom - map.getZoom());
  const maxMetres = MAX_SCALE_BAR_PIXELS * metresPerScreenPixel;
  const decade = 10 ** Math.floor(Math.log10(maxMetres));
  const metres = decade * ([5, 2].find((step) => step * decade <= maxMetres) ?? 1);
  setText("scale", formatDistance(metres));
  getElement("scale").style.width = `${metres / metresPerScreenPixel}px`;
}

on("colouring", drawLegend);
on("map", drawScaleBar);
map.on("zoom viewreset", drawScaleBar);
