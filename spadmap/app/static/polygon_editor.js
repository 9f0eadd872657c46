// A polygon that is drawn by tapping its corners, each of which can then be dragged.

import { L, captureTaps, map, toPosition } from "../viewer/api.js";

export const MIN_CORNER_COUNT = 3;
export const DRAWING_COLOUR = "#1565c0";
const CORNER_SIZE = 22;

export class PolygonEditor {
  #corners = [];
  #polygon = L.polygon([], { color: DRAWING_COLOUR, weight: 3, fillOpacity: 0.15, interactive: false });
  #layers = L.layerGroup([this.#polygon]).addTo(map);
  #releaseTaps = captureTaps((latLng) => this.addCorner(latLng));
  #onChange;

  /** Start drawing. `onChange` is called when the number of corners changes. */
  constructor(onChange) {
    this.#onChange = onChange;
    map.doubleClickZoom.disable(); // Leaflet takes two quick taps for a double tap, however far apart
  }

  get cornerCount() {
    return this.#corners.length;
  }

  addCorner(latLng) {
    const icon = L.divIcon({ className: "app-corner", iconSize: [CORNER_SIZE, CORNER_SIZE] });
    const corner = L.marker(latLng, { icon, draggable: true, keyboard: false }).addTo(this.#layers);
    corner.on("drag", () => this.#drawPolygon());
    this.#corners.push(corner);
    this.#drawPolygon();
    this.#onChange();
  }

  removeLastCorner() {
    this.#layers.removeLayer(this.#corners.pop());
    this.#drawPolygon();
    this.#onChange();
  }

  /** Return the polygon as a GeoJSON geometry. */
  toGeometry() {
    const positions = this.#corners.map((corner) => toPosition(corner.getLatLng()));
    return { type: "Polygon", coordinates: [[...positions, positions[0]]] };
  }

  close() {
    map.doubleClickZoom.enable();
    this.#releaseTaps();
    this.#layers.remove();
  }

  #drawPolygon() {
    this.#polygon.setLatLngs(this.#corners.map((corner) => corner.getLatLng()));
  }
}
