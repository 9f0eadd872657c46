// Marks the plan's points, the other readings and the current target on the map.

import { L, createElement, map, state, toLatLng } from "../viewer/api.js";
import { DRAWING_COLOUR } from "./polygon_editor.js";
import { findPoint, isLeafScan, isMeasured, isSameTarget, listPlannedTargets, locateTarget, walk } from "./walk.js";

export const MARKER_SIZE = 28;

export class WalkLayer {
  #markers = L.layerGroup();
  #route = L.polyline([], { color: DRAWING_COLOUR, weight: 3, dashArray: "2 8", interactive: false });
  #drawnKey = "";
  #onSelect;

  /** `onSelect` gets the target of a marker that is tapped. */
  constructor(onSelect) {
    this.#onSelect = onSelect;
  }

  setVisible(isVisible) {
    for (const layer of [this.#markers, this.#route]) {
      if (isVisible) layer.addTo(map);
      else layer.remove();
    }
  }

  /** Draw the markers, and a line from the user to `currentTarget`, which may be null. */
  draw(currentTarget) {
    const markers = walk.survey ? listMarkers(currentTarget) : [];
    const destination = markers.find((marker) => marker.style === "current")?.position;
    const hasRoute = destination && state.userPosition && !isLeafScan();
    this.#route.setLatLngs(hasRoute ? [state.userPosition, destination].map(convertPosition) : []);
    const key = JSON.stringify(markers);
    if (key === this.#drawnKey) return;
    this.#drawnKey = key;
    this.#markers.clearLayers();
    for (const { target, position, style, text } of markers) {
      const html = createElement("span", {}, text);
      const icon = L.divIcon({ html, className: `app-marker ${style}`, iconSize: [MARKER_SIZE, MARKER_SIZE] });
      const marker = L.marker(convertPosition(position), {
        icon,
        keyboard: false,
        zIndexOffset: style === "current" ? 1000 : 0,
      });
      marker.on("click", () => this.#onSelect(target)).addTo(this.#markers);
    }
  }
}

export const convertPosition = ({ longitude, latitude }) => toLatLng([longitude, latitude]);

function listMarkers(currentTarget) {
  const plannedTargets = listPlannedTargets();
  const targets = [...plannedTargets];
  for (const other of [...walk.readings, ...(currentTarget ? [currentTarget] : [])]) {
    const isAtPoint = other !== currentTarget && findPoint(other);
    if (!isAtPoint && !targets.some((target) => isSameTarget(target, other))) targets.push(other);
  }
  const markers = targets.map((target) => {
    const isCurrent = currentTarget && isSameTarget(target, currentTarget);
    const style = isCurrent ? "current" : isMeasured(target) ? "measured" : "planned";
    const number = plannedTargets.includes(target) ? (target.point ?? target.leaf) : null; // not an earlier plan's
    const text = String(number ?? (isCurrent ? "+" : "✓"));
    return { target, position: locateTarget(target), style, text };
  });
  return markers.filter((marker) => marker.position);
}
