// The marked point and the selected zone: sets them from taps and keys, and shows them on the map.
import { getColour, getElement } from "./dom.js";
import { L, getPadding, map, toBounds } from "./leaflet_map.js";
import { toLatLngs } from "./map_layers.js";
import { emit, on, state } from "./state.js";
import { findZoneAt } from "./zones.js";

const MIN_REVEALED_PIXELS = 40; // a smaller zone is zoomed to
const REVEAL_PADDING_FRACTION = 1.5; // of the zone's size, on each side

const selectionGroup = L.layerGroup().addTo(map);
const tapHandlers = [];

/** Send taps to `handler(latLng, zone)` instead of selecting. Return a function that ends this. */
export function captureTaps(handler) {
  const entry = { handler };
  tapHandlers.push(entry);
  return () => {
    if (tapHandlers.includes(entry)) tapHandlers.splice(tapHandlers.indexOf(entry), 1);
  };
}

export const areTapsCaptured = () => tapHandlers.length > 0;

/** Set the marked LatLng and the selected zone. Either may be null. */
export function setSelection(mark, zone) {
  state.mark = mark;
  state.selectedZone = zone;
  drawSelection();
  emit("select", zone);
}

/** Select the zone `id`, or none for null. With `reveal`, bring it into view. */
export function selectZone(id, { reveal = true } = {}) {
  const zone = id == null ? null : state.zones.find((candidate) => candidate.id === String(id));
  if (zone && reveal) showZone(zone);
  else setSelection(null, zone ?? null);
}

/** Select `zone`, and move the view if it is hidden or too small to see. */
export function showZone(zone) {
  setSelection(null, zone);
  if (!zone.centre) return;
  emit("reveal");
  const bounds = toBounds([zone.west, zone.south, zone.east, zone.north]);
  const size = map.project(bounds.getSouthEast()).subtract(map.project(bounds.getNorthWest()));
  const isTooSmall = Math.max(size.x, size.y) < MIN_REVEALED_PIXELS;
  if (isTooSmall) {
    map.fitBounds(bounds.pad(REVEAL_PADDING_FRACTION), { ...getPadding(), animate: false });
  } else if (size.x > map.getSize().x || size.y > map.getSize().y) {
    map.fitBounds(bounds, { ...getPadding(), animate: false });
  } else {
    for (const point of [bounds.getSouthEast(), bounds.getNorthWest(), zone.centre]) {
      map.panInside(point, { ...getPadding(), animate: false });
    }
  }
}

function drawSelection() {
  const { mark, selectedZone } = state;
  selectionGroup.clearLayers();
  if (selectedZone?.rings.length) {
    const rings = selectedZone.rings.map(toLatLngs);
    const style = { fill: false, interactive: false };
    L.polygon(rings, { ...style, color: "white", weight: 7 }).addTo(selectionGroup);
    const className = "selected-zone";
    L.polygon(rings, { ...style, color: getColour("--selection"), weight: 3.5, className }).addTo(selectionGroup);
  }
  if (mark) {
    const style = { radius: 6, color: "white", weight: 3, fillColor: getColour("--ink"), fillOpacity: 1 };
    L.circleMarker(mark, { ...style, className: "mark", interactive: false }).addTo(selectionGroup);
  }
}

function handleTap(latLng) {
  if (!state.map) return;
  const zone = findZoneAt(latLng);
  if (areTapsCaptured()) tapHandlers.at(-1).handler(latLng, zone);
  else setSelection(latLng, zone);
}

/** Return the zone of `state.zones` that corresponds to `zone` of an earlier date or version. Ids need not be unique. */
function findCorrespondingZone(zone) {
  const getDistance = ({ centre }) => (centre && zone.centre ? centre.distanceTo(zone.centre) : 0);
  const candidates = state.zones.filter(({ id }) => id === zone.id);
  return candidates.sort((first, second) => getDistance(first) - getDistance(second))[0] ?? null;
}

on("zones", () => {
  const { mark, selectedZone } = state;
  if (selectedZone) setSelection(mark, findCorrespondingZone(selectedZone));
  else if (mark) setSelection(mark, findZoneAt(mark));
});
map.on("click", (event) => handleTap(event.latlng));
map.on("keydown", ({ originalEvent: { key, target } }) => {
  if (target !== map.getContainer()) return;
  if (key === "Enter") handleTap(map.getCenter());
  if (key === "Escape") setSelection(null, null);
});
getElement("close-readout").onclick = () => setSelection(null, null);
