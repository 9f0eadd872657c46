// "Me": follows the browser's position, shows it on the map, and gives distances and directions from it.
import { getColour, getElement } from "./dom.js";
import { formatDistance } from "./format.js";
import { L, getPadding, map, toBounds, toLatLng, toPosition } from "./leaflet_map.js";
import { showNotice } from "./notices.js";
import { emit, on, state } from "./state.js";

const METRES_PER_DEGREE = 111195; // of latitude
const MAX_REVEAL_METRES = 2000; // from the map; a user who is further away is told the distance instead
const COMPASS_POINTS = ["north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west"];
const NOTICE_KEY = "position";

const positionGroup = L.layerGroup().addTo(map);
let watchId = null;
let shouldReveal = false;

/** Return the distance in `metres` and the direction in `degrees` from north, between two nearby positions. */
export function describeBearing(from, to) {
  const longitudeDifference = ((to.longitude - from.longitude + 540) % 360) - 180;
  const east = longitudeDifference * Math.cos(((from.latitude + to.latitude) * Math.PI) / 360);
  const north = to.latitude - from.latitude;
  const metres = METRES_PER_DEGREE * Math.hypot(east, north);
  const degrees = ((Math.atan2(east, north) * 180) / Math.PI + 360) % 360;
  const direction = COMPASS_POINTS[Math.round(degrees / 45) % COMPASS_POINTS.length];
  return {
    metres,
    degrees,
    text: `${metres < 1000 ? `${Math.round(metres)} m` : formatDistance(metres)} ${direction}`,
  };
}

/** Return `describeBearing` from the user to `latLng`. */
export function describeBearingFromUser(latLng) {
  const [longitude, latitude] = toPosition(latLng);
  return describeBearing(state.userPosition, { longitude, latitude });
}

/** Follow the browser's position, unless that is being done. */
export function watchPosition() {
  watchId ??= navigator.geolocation.watchPosition(handlePosition, handleError, { enableHighAccuracy: true });
}

function setUserPosition(position) {
  state.userPosition = position;
  getElement("locate").ariaPressed = Boolean(position);
  drawPosition();
  emit("position", position);
}

function handlePosition({ coords: { longitude, latitude, accuracy } }) {
  setUserPosition({ longitude, latitude, accuracy });
  if (shouldReveal) revealPosition();
}

function handleError(error) {
  if (error.code === error.PERMISSION_DENIED) {
    navigator.geolocation.clearWatch(watchId);
    watchId = null;
  }
  setUserPosition(null); // the last position would give a wrong distance
  const reason = isSecureContext ? error.message : "the page is not served over HTTPS";
  showNotice(`This browser gives no position: ${reason}`, { level: "caution", key: NOTICE_KEY });
}

const getUserLatLng = () => toLatLng([state.userPosition.longitude, state.userPosition.latitude]);

function drawPosition() {
  positionGroup.clearLayers();
  if (!state.userPosition || !state.map?.is_georeferenced) return;
  const colour = getColour("--position");
  const accuracyStyle = { color: colour, weight: 1, fillOpacity: 0.12, interactive: false };
  L.circle(getUserLatLng(), { ...accuracyStyle, radius: state.userPosition.accuracy }).addTo(positionGroup);
  const style = { radius: 8, color: "white", weight: 3, fillColor: colour, fillOpacity: 1, interactive: false };
  L.circleMarker(getUserLatLng(), { ...style, className: "user-position" }).addTo(positionGroup);
}

/** Bring the user into view: with the selection if there is one, and with the map if the user is outside it. */
function revealPosition() {
  shouldReveal = false;
  if (!state.map?.is_georeferenced) return;
  const mapBounds = toBounds(state.map.bounds);
  const user = getUserLatLng();
  const target = state.mark ?? state.selectedZone?.centre;
  const bearing = describeBearingFromUser(mapBounds.getCenter());
  const options = { ...getPadding(), maxZoom: map.getZoom(), animate: false };
  if (mapBounds.contains(user) && !target) map.panInside(user, options);
  else if (mapBounds.contains(user) || bearing.metres < MAX_REVEAL_METRES) {
    map.fitBounds((target ? L.latLngBounds(target, target) : mapBounds).extend(user).pad(0.1), options);
  } else showNotice(`The map is ${bearing.text} of you.`, { key: NOTICE_KEY });
}

on("map", () => {
  getElement("locate").hidden = !state.map?.is_georeferenced;
  drawPosition();
});
getElement("locate").onclick = () => {
  shouldReveal = true;
  watchPosition();
  if (state.userPosition) revealPosition();
};
