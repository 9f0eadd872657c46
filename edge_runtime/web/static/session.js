// Polls the source, and decides which map is displayed. A new map never replaces one that the user is examining.
import { setText } from "./dom.js";
import { fitMap, map } from "./leaflet_map.js";
import { showNotice } from "./notices.js";
import { RequestError, fetchContent, request } from "./requests.js";
import { readSavedView, saveView } from "./saved_view.js";
import { areTapsCaptured, setSelection } from "./selection.js";
import { emit, on, state } from "./state.js";
import { fetchZones } from "./zones.js";

const POLL_INTERVAL_MS = 1000;
const MAP_TIMEOUT_MS = 60000;
const SAVE_DELAY_MS = 150; // browsers limit how often the address may change

let savedView = readSavedView();
let requestedId = savedView?.mapId ?? null; // the map to display
let featuredId = null;
let sourceVersion = null;
let latestLoad = null;
let dismissNewMapNotice;
let saveTimer;

const isExamining = () => state.isViewMoved || Boolean(state.mark || state.selectedZone) || areTapsCaptured();

function restoreSavedView({ centre, zoom, mark, zoneId }) {
  if (centre) map.setView(centre, zoom, { animate: false });
  setSelection(mark, state.zones.find(({ id }) => id === zoneId) ?? null);
}

/** Replace the map and its zones together, so that no value is ever shown under another date's heading. */
function displayMap(description, table) {
  const isSameGround = [description, ...(description?.series ?? [])].some(
    (entry) => entry && entry.id === state.map?.id,
  );
  const isSameMap = isSameGround && description.id === state.map.id;
  const hasGrown = isSameMap && String(description.bounds) !== String(state.map.bounds);
  if (!isSameGround) setSelection(null, null);
  Object.assign(state, { map: description, ...table });
  emit("map", description);
  emit("zones", state.zones);
  if (!isSameGround || (hasGrown && !state.isViewMoved)) fitMap();
  if (description && description.id === savedView?.mapId) restoreSavedView(savedView);
  savedView = null;
  emit("layers");
  if (description) setText("placeholder", "");
  if (description?.id === featuredId) dismissNewMapNotice?.();
}

/** Fetch and display the map `id`, unless another is requested meanwhile. */
async function loadMap(id) {
  const load = Promise.all([request("viewer/map", { query: { id }, timeout: MAP_TIMEOUT_MS }), fetchZones(id)]);
  latestLoad = load;
  try {
    const [description, table] = await load;
    if (load === latestLoad) displayMap(description, table);
  } finally {
    if (load === latestLoad) latestLoad = null;
  }
}

/** Display the map `id`. If it cannot be loaded, say so and keep the displayed one. */
export async function showMap(id) {
  requestedId = id;
  try {
    await loadMap(id);
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    if (requestedId === id && state.map) requestedId = state.map.id;
    showNotice(`The map could not be loaded: ${error.message}`, { level: "error", key: "load" });
  }
}

/** Follow a new featured map if the user was idly watching the previous one. Otherwise, offer it. */
function handleFeaturedMap(id, isRequestedMapGone) {
  const previousId = featuredId;
  featuredId = id;
  if (id === null || id === requestedId) return;
  const isFollowing = requestedId === previousId && !isExamining();
  if (requestedId === null || isFollowing || (isRequestedMapGone && !state.map)) {
    requestedId = id;
  } else if (previousId !== null) {
    const action = { label: "Show", onClick: () => showMap(featuredId) };
    dismissNewMapNotice = showNotice("A new map has arrived.", { action, key: "new map", duration: 0 });
  }
}

function setOnline(isOnline) {
  if (state.isOnline === isOnline) return;
  state.isOnline = isOnline;
  emit("connection", isOnline);
}

/** Return the source's state with the version of the map `id`. A service worker may answer with an earlier one. */
async function fetchSourceState(id) {
  const { response, content } = await fetchContent("viewer/state", { query: { id } });
  const source = JSON.parse(await content.text());
  setOnline(!response.headers.has("X-From-Cache"));
  emit("source", source);
  if (!state.isOnline) emit("source-error", new RequestError("spadmap does not answer.", 0));
  if (source.version !== sourceVersion) {
    sourceVersion = source.version;
    emit("change", source.version);
  }
  return source;
}

async function synchronise() {
  const polledId = requestedId;
  const source = await fetchSourceState(polledId);
  if (polledId !== requestedId || latestLoad) return;
  const isGone = polledId !== null && source.map_version === null;
  if (source.featured_id !== featuredId) handleFeaturedMap(source.featured_id, isGone);
  if (requestedId !== polledId) {
    await loadMap(requestedId);
  } else if (isGone) {
    if (state.map) displayMap(null, { zones: [] });
    setText("placeholder", "This map has been moved away or replaced. Choose another under Maps.");
  } else if (requestedId !== null && (state.map?.id !== requestedId || state.map.version !== source.map_version)) {
    await loadMap(requestedId);
  }
}

/** Bring the page up to date with its source now. */
export async function refresh() {
  try {
    await synchronise();
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    setOnline(error.status !== 0);
    emit("source-error", error);
  }
}

export async function startPolling() {
  try {
    await refresh();
  } finally {
    setTimeout(startPolling, POLL_INTERVAL_MS);
  }
}

function scheduleSave() {
  clearTimeout(saveTimer);
  saveTimer = setTimeout(() => {
    if (state.map) saveView({ isDefault: state.map.id === featuredId && !isExamining() });
  }, SAVE_DELAY_MS);
}

for (const name of ["view", "select", "map"]) on(name, scheduleSave);
