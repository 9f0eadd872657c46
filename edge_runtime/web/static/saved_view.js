// Keeps the map, the view and the selection in the address's fragment, so that a reload or a link restores them.
import { L, map } from "./leaflet_map.js";
import { state } from "./state.js";

const DEGREE_DECIMALS = 9;

const formatLatLng = ({ lat, lng }) => `${lat.toFixed(DEGREE_DECIMALS)},${lng.toFixed(DEGREE_DECIMALS)}`;

function parseLatLng(text) {
  const numbers = (text ?? "").split(",").map(Number);
  return numbers.length === 2 && numbers.every(Number.isFinite) ? L.latLng(numbers) : null;
}

/** Save the view, or with `isDefault` remove it, so that the page opens on the newest map. */
export function saveView({ isDefault }) {
  const parameters = new URLSearchParams();
  if (!isDefault) {
    parameters.set("map", state.map.id);
    if (state.isViewMoved) parameters.set("centre", formatLatLng(map.getCenter()));
    if (state.isViewMoved) parameters.set("zoom", map.getZoom().toFixed(4));
    if (state.mark) parameters.set("mark", formatLatLng(state.mark));
    if (state.selectedZone) parameters.set("zone", state.selectedZone.id);
  }
  history.replaceState(null, "", `${location.pathname}${location.search}${parameters.size ? "#" : ""}${parameters}`);
}

/** Return the saved view, or null if there is none. */
export function readSavedView() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (!parameters.has("map")) return null;
  const zoom = Number.parseFloat(parameters.get("zoom"));
  return {
    mapId: parameters.get("map"),
    centre: Number.isFinite(zoom) ? parseLatLng(parameters.get("centre")) : null,
    zoom,
    mark: parseLatLng(parameters.get("mark")),
    zoneId: parameters.get("zone"),
  };
}
