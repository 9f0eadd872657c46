// The layers of the displayed map: the picture of the ground, the estimates and the overlays.
import { getElement } from "./dom.js";
import { L, map, toBounds } from "./leaflet_map.js";
import { on, state } from "./state.js";
import { TileLayer } from "./tile_layer.js";
import { colouring } from "./zone_colours.js";

const EXTRA_MAP_ZOOM_LEVELS = 2; // beyond the native one, so that the edges of rotated pixels stay straight
// How long the previous layer may stay while the next one loads: that of another map, and an earlier version.
const OTHER_MAP_DELAY_MS = 400;
const SAME_MAP_DELAY_MS = 10000;
const OVERLAY_COLOURS = ["#be1e1e", "#c81ec8", "#1565e0"];

const groundPane = map.createPane("ground");
const estimatePane = map.createPane("estimates");
const overlayGroup = L.layerGroup().addTo(map);
const tileLayers = { ground: null, estimates: null };

export const getOverlayColour = (index) => OVERLAY_COLOURS[index % OVERLAY_COLOURS.length];

/** Return the LatLngs of `ring`, which is [longitude, latitude, longitude, latitude, ...]. */
export const toLatLngs = (ring) =>
  Array.from({ length: ring.length / 2 }, (_, index) => L.latLng(ring[2 * index + 1], ring[2 * index]));

/** Show `layer` in the pane `name`. The previous one stays until it has loaded, so that the map does not flicker. */
function replaceLayer(name, layer) {
  const previousLayer = tileLayers[name];
  if (JSON.stringify(layer?.query) === JSON.stringify(previousLayer?.query)) return;
  const removePreviousLayer = () => previousLayer?.remove();
  tileLayers[name] = layer;
  layer?.once("load", removePreviousLayer).addTo(map);
  if (!layer) removePreviousLayer();
  else
    setTimeout(
      removePreviousLayer,
      layer.query.id === previousLayer?.query.id ? SAME_MAP_DELAY_MS : OTHER_MAP_DELAY_MS,
    );
}

function createEstimateLayer({ id, version, legend: { low, high }, bounds, native_zoom: nativeZoom }) {
  const finestZoom = Math.ceil(nativeZoom) + EXTRA_MAP_ZOOM_LEVELS;
  const options = { pane: "estimates", bounds: toBounds(bounds), finestZoom };
  return new TileLayer("viewer/tile", { id, version, low, high }, options);
}

function createGroundLayer({ id, ground }) {
  const options = { pane: "ground", bounds: toBounds(ground.bounds), finestZoom: Math.ceil(ground.native_zoom) };
  return new TileLayer("viewer/ground-tile", { id, version: ground.version }, options);
}

function drawGround() {
  const isShown = state.map?.ground && getElement("show-ground").checked;
  getElement("ground-option").hidden = !state.map?.ground;
  replaceLayer("ground", isShown ? createGroundLayer(state.map) : null);
}

function drawOverlays(overlays) {
  overlayGroup.clearLayers();
  overlays.forEach(({ shapes }, index) => {
    const style = { color: getOverlayColour(index), weight: 2, dashArray: "6 5", fillOpacity: 0.1, interactive: false };
    for (const rings of shapes) L.polygon(rings.map(toLatLngs), style).addTo(overlayGroup);
  });
}

function showLayerOptions(isShown) {
  getElement("layers").hidden = !isShown;
  getElement("layers-button").ariaExpanded = isShown;
}

function applyOpacity() {
  estimatePane.style.opacity = getElement("opacity").value / 100;
  estimatePane.hidden = colouring !== null;
}

// Once the view has been set, so that no tile is requested for the previous one.
on("layers", () => {
  replaceLayer("estimates", state.map && createEstimateLayer(state.map));
  drawGround();
  drawOverlays(state.map?.overlays ?? []);
});
groundPane.style.zIndex = 200;
estimatePane.style.zIndex = 250;
on("colouring", applyOpacity);
getElement("opacity").addEventListener("input", applyOpacity);
getElement("show-ground").onchange = drawGround;
getElement("layers-button").onclick = () => showLayerOptions(getElement("layers").hidden);
map.on("click movestart", () => showLayerOptions(false));
