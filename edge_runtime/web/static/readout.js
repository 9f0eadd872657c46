// The card that gives the value, the position and the distance of the selection.
import { getElement, setText } from "./dom.js";
import { capitalise, formatDistance, formatInterval, formatUnit, formatZoneChange, formatZoneValue } from "./format.js";
import { toPosition } from "./leaflet_map.js";
import { describeBearingFromUser } from "./position.js";
import { request } from "./requests.js";
import { on, state } from "./state.js";

const RETRY_DELAY_MS = 2000;
const COARSE_POSITION_METRES = 1; // from this error on, coordinates lose their sixth decimal, which is 0.1 m

let valueRequest = new AbortController();

function drawZone(zone) {
  const summary = state.map?.summary;
  const unit = zone?.mean == null ? "" : ` ${formatUnit(summary)}`;
  const change = zone ? formatZoneChange(zone, summary, state.changeUnit) : "";
  const changeUnit = /\d/.test(change) ? state.changeUnit : "";
  setText("zone-name", zone ? `${capitalise(state.zoneNoun)} ${zone.id}` : "");
  setText("zone-value", zone ? `${formatZoneValue(zone, summary)}${unit}` : "");
  setText("zone-change", change && `Change: ${change} ${changeUnit}`.trim());
  setText("zone-note", capitalise(zone?.note ?? ""));
}

/** Return the text for `pixel`, a response of viewer/value. */
function describePixel(pixel, summary) {
  if (pixel.estimate === null) return "No estimate here";
  const palerThan = pixel.is_paler ? summary.paler_than : null;
  const text = `Here: ${formatInterval({ ...pixel, palerThan }, summary)} ${formatUnit(summary)}`;
  if (pixel.is_paler) return `${text}, paler than the readings`;
  return pixel.is_flagged ? `${text}, but unlike the training data` : text;
}

function describeCoordinates(latLng) {
  const { is_single_frame: isSingleFrame, summary } = state.map;
  const decimals = isSingleFrame || summary.position_error >= COARSE_POSITION_METRES ? 5 : 6;
  const [longitude, latitude] = toPosition(latLng);
  const error = summary.position_error ? ` ± ${formatDistance(summary.position_error)}` : "";
  const warning = isSingleFrame ? ", uncorrected" : "";
  return `${latitude.toFixed(decimals)}, ${longitude.toFixed(decimals)}${error}${warning}`;
}

function drawPosition() {
  const latLng = state.map?.is_georeferenced && (state.mark ?? state.selectedZone?.centre);
  setText("coordinates", latLng ? describeCoordinates(latLng) : "");
  setText("bearing", latLng && state.userPosition ? `${describeBearingFromUser(latLng).text} of you` : "");
}

/** Show the value at the mark, and try until it has been read. `signal` ends this when the mark or the map changes. */
async function showValue(signal) {
  const { map, mark } = state;
  try {
    const query = { id: map.id, longitude: mark.lng, latitude: mark.lat };
    const pixel = await request("viewer/value", { query, signal });
    if (!signal.aborted) setText("value", describePixel(pixel, map.summary));
  } catch {
    if (signal.aborted) return;
    setText("value", "The value here could not be read. Trying again.");
    setTimeout(() => signal.aborted || showValue(signal), RETRY_DELAY_MS);
  }
}

function drawReadout() {
  const { map, mark, selectedZone } = state;
  valueRequest.abort();
  valueRequest = new AbortController();
  getElement("readout").hidden = !map || !(mark || selectedZone);
  drawZone(selectedZone);
  setText("value", map && mark ? "Reading…" : "");
  drawPosition();
  if (map && mark) showValue(valueRequest.signal);
}

on("select", drawReadout);
on("position", drawPosition);
