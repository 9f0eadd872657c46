// The Leaflet map, and its view.
import { leaflet } from "../vendor/index.js";
import { getElement } from "./dom.js";
import { emit, on, state } from "./state.js";

const MAX_ZOOM_ABOVE_NATIVE = 5; // a pixel of the map is then 32 pixels wide
const MAX_ZOOM = 30;
const MIN_ZOOM = 3;
const FIT_MARGIN_PIXELS = 16;
const MAX_COVERED_FRACTION = 0.45; // of the view's width or height, that the controls on one side may claim
const MIN_WIDE_ASPECT_RATIO = 2; // as of a phone on its side

export const L = leaflet;
export const map = L.map("map", {
  center: [0, 0],
  zoom: MIN_ZOOM,
  minZoom: MIN_ZOOM,
  maxZoom: MAX_ZOOM,
  zoomSnap: 0,
  wheelPxPerZoomLevel: 40,
  zoomControl: false,
  attributionControl: false,
  trackResize: false,
  fadeAnimation: false,
  zoomAnimation: !matchMedia("(prefers-reduced-motion)").matches,
});

let isAutomaticMove = false;

export const toBounds = ([west, south, east, north]) => L.latLngBounds([south, west], [north, east]);

/** Return the LatLng of a WGS 84 position, on the same side of the antimeridian as the map. */
export function toLatLng([longitude, latitude]) {
  const origin = state.map?.bounds[0] ?? 0;
  return L.latLng(latitude, longitude - 360 * Math.round((longitude - origin) / 360));
}

/** Return [longitude, latitude], with the longitude within ±180°. */
export const toPosition = ({ lng, lat }) => [lng - 360 * Math.round(lng / 360), lat];

/** Return the options that make `fitBounds` and `panInside` avoid the controls that lie over the map. */
export function getPadding() {
  const size = map.getSize();
  const footer = getElement("map-footer");
  const isFooterBeside = size.x > MIN_WIDE_ASPECT_RATIO * size.y && footer.offsetWidth < size.x / 2;
  const left = isFooterBeside ? footer.offsetWidth : 0;
  const top = isFooterBeside ? 0 : getElement("dates").offsetHeight;
  const right = size.x > size.y ? getElement("tools").offsetWidth : 0;
  const bottom = isFooterBeside ? 0 : footer.offsetHeight;
  const toPadding = (x, y) =>
    [x, y].map((length, axis) => {
      return FIT_MARGIN_PIXELS + Math.min(length, MAX_COVERED_FRACTION * (axis ? size.y : size.x));
    });
  return { paddingTopLeft: toPadding(left, top), paddingBottomRight: toPadding(right, bottom) };
}

function moveAutomatically(move) {
  isAutomaticMove = true;
  move();
  isAutomaticMove = false;
}

/** Show the whole map, and keep doing so as it grows, until the user moves the view. */
export function fitMap() {
  if (!state.map) return;
  state.isViewMoved = false;
  moveAutomatically(() => {
    map.fitBounds(toBounds(state.map.bounds), { ...getPadding(), animate: false });
  });
  emit("view");
}

/** Update the map's size at once, after a change of the layout. */
export function updateMapSize() {
  const { clientWidth, clientHeight } = map.getContainer();
  if (!clientWidth || !clientHeight || map.getSize().equals([clientWidth, clientHeight])) return;
  moveAutomatically(() => map.invalidateSize({ animate: false }));
  if (!state.isViewMoved) fitMap();
}

map.on("movestart zoomstart", () => {
  if (!isAutomaticMove) state.isViewMoved = true;
});
on("map", (description) => {
  if (description) map.options.maxZoom = Math.min(description.native_zoom + MAX_ZOOM_ABOVE_NATIVE, MAX_ZOOM);
});
map.on("moveend", () => emit("view"));
// Leaflet focuses the map on a tap too, which `:focus-visible` can mistake for keyboard input.
addEventListener("keydown", () => map.getContainer().classList.add("keyboard"));
addEventListener("pointerdown", () => map.getContainer().classList.remove("keyboard"), { capture: true });
map.getSize(); // Leaflet caches the size, which `updateMapSize` compares
new ResizeObserver(updateMapSize).observe(map.getContainer());
getElement("zoom-in").onclick = () => map.zoomIn();
getElement("zoom-out").onclick = () => map.zoomOut();
getElement("fit").onclick = fitMap;
