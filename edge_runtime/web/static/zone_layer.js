// Draws the outlines and labels of the zones in view on one canvas, which Leaflet moves while the user pans.
import { createElement, getColour, getElement } from "./dom.js";
import { L, map } from "./leaflet_map.js";
import { on, state } from "./state.js";
import { colouring } from "./zone_colours.js";
import { findZonesIn } from "./zones.js";

const MARGIN_FRACTION = 0.25; // of the view, drawn on each side
const MAX_PIXEL_RATIO = 2;
const MAX_OUTLINE_COUNT = 2500; // more would take longer than a frame to draw
// The width of a typical zone in pixels: from the first, it is outlined, and from the second, more strongly.
const MIN_OUTLINED_WIDTH = 7;
const MIN_HALO_WIDTH = 40;
const MIN_FILLED_SIZE = 2; // pixels
const MAX_RECTANGLE_SIZE = 20; // pixels
const MAX_FREELY_LABELLED_COUNT = 40; // with more zones, a label must fit its zone
const MIN_LABELLED_SIZE = 48; // pixels
const LABELLED_SIZE_RATIO = 1.5; // of a zone's size to its label's width
const MAX_LABEL_LENGTH = 16;
const LABEL_HEIGHT = 16;
const LABEL_PADDING = 3;
const LABEL_GAP = 6;
const LABEL_FONT = "600 12px system-ui, sans-serif";

const canvas = createElement("canvas", { id: "zone-canvas" });
const context = canvas.getContext("2d");
map.createPane("zones").style.zIndex = 300;
const overlay = L.svgOverlay(canvas, map.getBounds(), { pane: "zones" }).addTo(map); // it accepts any element

/** Return functions from degrees to the pixels of a canvas whose top left corner is at `origin`, in world pixels. */
function buildProjection(origin) {
  const worldSize = L.CRS.EPSG3857.scale(map.getZoom());
  return {
    toX: (longitude) => worldSize * (0.5 + longitude / 360) - origin.x,
    toY: (latitude) => worldSize * (0.5 - Math.asinh(Math.tan((latitude * Math.PI) / 180)) / (2 * Math.PI)) - origin.y,
  };
}

// Each zone is a path of its own: a rasteriser takes far longer for one path with thousands of rings.
function traceOutline(zone, { toX, toY }) {
  context.beginPath();
  for (const ring of zone.rings) {
    context.moveTo(toX(ring[0]), toY(ring[1]));
    for (let index = 2; index < ring.length; index += 2) context.lineTo(toX(ring[index]), toY(ring[index + 1]));
  }
}

/** Fill each zone with its colour. Among many, a small one is drawn as its rectangle, which is much quicker. */
function fillZones(items, projection) {
  const canUseRectangles = items.length > MAX_OUTLINE_COUNT;
  context.globalAlpha = getElement("opacity").value / 100;
  for (const { zone, width, height } of items) {
    const colour = colouring.getColour(zone);
    if (!colour) continue;
    context.fillStyle = colour;
    if (canUseRectangles && Math.max(width, height) < MAX_RECTANGLE_SIZE) {
      const size = [Math.max(width, MIN_FILLED_SIZE), Math.max(height, MIN_FILLED_SIZE)];
      context.fillRect(projection.toX(zone.west), projection.toY(zone.north), ...size);
    } else {
      traceOutline(zone, projection);
      context.fill("evenodd");
    }
  }
  context.globalAlpha = 1;
}

/** Outline all of `items` in one style, which is fainter the smaller they are, so that it does not hide the map. */
function strokeOutlines(items, projection) {
  const widths = Float64Array.from(items, ({ width, height }) => Math.min(width, height)).sort();
  const typicalWidth = widths[Math.floor(widths.length / 2)];
  if (typicalWidth < MIN_OUTLINED_WIDTH && items.length > MAX_FREELY_LABELLED_COUNT) return;
  const hasHalo = typicalWidth >= MIN_HALO_WIDTH || items.length <= MAX_FREELY_LABELLED_COUNT;
  const haloColour = getColour("--halo");
  const lineColour = getColour(hasHalo || !state.map.ground ? "--outline" : "--faint-outline");
  context.lineJoin = "round";
  for (const { zone } of items) {
    traceOutline(zone, projection);
    if (hasHalo) strokePath(haloColour, 3);
    strokePath(lineColour, 1);
  }
}

function strokePath(colour, width) {
  context.strokeStyle = colour;
  context.lineWidth = width;
  context.stroke();
}

const shortenLabel = (id) => (id.length > MAX_LABEL_LENGTH ? `${id.slice(0, MAX_LABEL_LENGTH - 1)}…` : id);

const areLabelsOverlapping = (first, second) =>
  Math.abs(first.y - second.y) < LABEL_HEIGHT + LABEL_GAP &&
  Math.abs(first.x - second.x) < (first.width + second.width) / 2 + LABEL_GAP;

/** Return the labels of `items` that overlap no other. Among many zones, a label may cover only part of its own. */
function placeLabels(items, { toX, toY }) {
  const mustFit = state.zones.length > MAX_FREELY_LABELLED_COUNT;
  const labels = [];
  for (const item of items) {
    const { zone } = item;
    const size = Math.max(item.width, item.height);
    if (!zone.centre || (mustFit && size < MIN_LABELLED_SIZE)) continue;
    const text = shortenLabel(zone.id);
    const width = Math.max(context.measureText(text).width + 2 * LABEL_PADDING, LABEL_HEIGHT);
    if (mustFit && size < LABELLED_SIZE_RATIO * width) continue;
    const label = { text, width, x: toX(zone.centre.lng), y: toY(zone.centre.lat) };
    if (!labels.some((other) => areLabelsOverlapping(label, other))) labels.push(label);
  }
  return labels;
}

function drawLabels(items, projection) {
  const backgroundColour = getColour("--label");
  const textColour = getColour("--ink");
  Object.assign(context, { font: LABEL_FONT, textAlign: "center", textBaseline: "middle" });
  for (const { text, width, x, y } of placeLabels(items, projection)) {
    context.beginPath();
    context.roundRect(x - width / 2, y - LABEL_HEIGHT / 2, width, LABEL_HEIGHT, LABEL_HEIGHT / 2);
    context.fillStyle = backgroundColour;
    context.fill();
    context.fillStyle = textColour;
    context.fillText(text, x, y + 1);
  }
}

function drawZones() {
  const margin = map.getSize().multiplyBy(MARGIN_FRACTION).round();
  const { min, max } = map.getPixelBounds();
  const origin = min.subtract(margin);
  const end = max.add(margin);
  const bounds = L.latLngBounds(map.unproject(origin), map.unproject(end));
  const projection = buildProjection(origin);
  const items = findZonesIn(bounds).map((zone) => ({
    zone,
    width: projection.toX(zone.east) - projection.toX(zone.west),
    height: projection.toY(zone.south) - projection.toY(zone.north),
  }));
  const isCrowded = items.length > MAX_OUTLINE_COUNT;
  canvas.hidden = !items.length || (isCrowded && !colouring);
  if (canvas.hidden) return;
  const pixelRatio = Math.min(devicePixelRatio, MAX_PIXEL_RATIO);
  canvas.width = (end.x - origin.x) * pixelRatio;
  canvas.height = (end.y - origin.y) * pixelRatio;
  context.scale(pixelRatio, pixelRatio);
  overlay.setBounds(bounds);
  if (colouring) fillZones(items, projection);
  if (isCrowded) return;
  if (getElement("show-outlines").checked) strokeOutlines(items, projection);
  if (getElement("show-labels").checked) drawLabels(items, projection);
}

on("view", drawZones);
on("colouring", drawZones);
getElement("opacity").addEventListener("input", () => colouring && drawZones());
getElement("show-outlines").onchange = drawZones;
getElement("show-labels").onchange = drawZones;
