// The plan and the readings of the survey on the map: the server's last answer, with the unconfirmed operations applied.
//
// A target says where a reading is taken, by its `plot`, its `leaf`, or its `longitude` and `latitude`. One of the plan
// also has the number `point`. A reading is a target too.

import { capitalise, emit, on, request, state } from "../viewer/api.js";
import { listOperations } from "./outbox.js";
import { readStored, serialise, store, writeStored } from "./store.js";

const KEY_DECIMALS = 6; // of a degree, about 10 cm

/** `survey` is null until its plan is known. A reading may have `isWaiting`, or a `refusal`. */
export const walk = { survey: null, points: [], readings: [], limits: null };

let confirmedCount = 0;

export const isLeafScan = () => walk.survey.kind === "leaves";
const findZone = (target) => state.zones.find((zone) => zone.id === String(target.leaf ?? target.plot));

function getTargetKey({ plot, leaf, longitude, latitude }) {
  if (plot) return `plot ${plot}`;
  return leaf ? `leaf ${leaf}` : `${longitude?.toFixed(KEY_DECIMALS)} ${latitude?.toFixed(KEY_DECIMALS)}`;
}

/** Return whether two targets are the same plant. A point's number does not say, as the plan may have changed. */
export const isSameTarget = (first, second) => getTargetKey(first) === getTargetKey(second);

/** Return the targets that the user is led to, in order: the plan's points, or a scan's leaves. */
export function listPlannedTargets() {
  if (isLeafScan()) return state.zones.map((zone) => ({ leaf: Number(zone.id) }));
  return walk.points.map(({ id, plot, longitude, latitude, radius }) => ({
    point: id,
    plot,
    longitude,
    latitude,
    radius,
  }));
}

/** Return whether `target` has a reading. For a point, the server also counts the readings that lie near it. */
export function isMeasured(target) {
  const serverIds = walk.points.find((point) => isSameTarget(point, target))?.reading_ids ?? [];
  return walk.readings.some(
    (reading) => !reading.refusal && (serverIds.includes(reading.id) || isSameTarget(reading, target)),
  );
}

/** Return the {longitude, latitude} of `target` on the map, or null if it is unknown. */
export function locateTarget({ longitude, latitude, ...target }) {
  if (Number.isFinite(longitude)) return { longitude, latitude };
  const centre = findZone(target)?.centre;
  return centre ? { longitude: centre.lng, latitude: centre.lat } : null;
}

/** Return the point of the current plan at `target`, if any. */
export const findPoint = (target) =>
  walk.points.find((point) => isSameTarget(point, target) || point.reading_ids.includes(target.id));

/** Return the number of plants that have a reading and are not in the plan. */
export function countUnplannedPlants() {
  const readings = walk.readings.filter((reading) => !reading.refusal && !reading.leaf && !findPoint(reading));
  return new Set(readings.map(getTargetKey)).size;
}

/** Return the name of `target`. Its number is that in the current plan, so that no two plants share one. */
export function describeTarget(target) {
  const { plot, leaf, longitude, latitude } = target;
  const point = findPoint(target)?.id;
  if (leaf) return `Leaf ${leaf}`;
  const plotName = plot && `${state.zoneNoun} ${plot}`;
  if (point) return plot ? `Point ${point}, ${plotName}` : `Point ${point}`;
  if (plot) return capitalise(plotName);
  // A row that was typed into readings.csv may have only its point's number.
  return latitude == null ? `Point ${target.point}` : `${latitude.toFixed(5)}, ${longitude.toFixed(5)}`;
}

function applyOperation(readings, { reading_id: id, reading }, status = {}) {
  const changed = reading ? [{ ...reading, id, ...status }] : [];
  const index = readings.findIndex((other) => other.id === id);
  return index < 0 ? [...readings, ...changed] : readings.toSpliced(index, 1, ...changed);
}

function rebuildWalk() {
  const survey = store.project?.surveys.find(({ id }) => id === state.map?.id);
  const stored = survey && readStored(`walk:${survey.id}`);
  Object.assign(walk, stored ? { survey, ...stored } : { survey: null, points: [], readings: [] });
  for (const operation of stored ? listOperations() : []) {
    if (operation.survey !== survey.id) continue;
    walk.readings = applyOperation(walk.readings, operation, {
      isWaiting: !operation.refusal,
      refusal: operation.refusal,
    });
  }
  emit("walk");
}

const loadWalk = serialise(async () => {
  const surveyId = state.map?.id;
  if (!store.project?.surveys.some(({ id }) => id === surveyId)) return;
  const countBefore = confirmedCount;
  const response = await request("app/readings", { query: { survey: surveyId } });
  if (confirmedCount !== countBefore) return; // it may lack the confirmed reading, and another load is due
  writeStored(`walk:${surveyId}`, response);
  rebuildWalk();
});

function handleOutboxChange(confirmedOperation) {
  const key = `walk:${confirmedOperation?.survey}`;
  const stored = confirmedOperation && readStored(key);
  if (stored) {
    writeStored(key, { ...stored, readings: applyOperation(stored.readings, confirmedOperation) });
    confirmedCount++;
    loadWalk();
  }
  rebuildWalk();
}

export function startWalk() {
  const reloadWalk = () => {
    rebuildWalk();
    loadWalk();
  };
  on("project", reloadWalk);
  on("outbox", handleOutboxChange);
  on("map", reloadWalk);
  on("zones", rebuildWalk);
}
