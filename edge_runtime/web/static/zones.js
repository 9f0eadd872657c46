// Loads the plots, trees or leaves of a map, and finds and ranks them.
import { L } from "./leaflet_map.js";
import { request } from "./requests.js";
import { state } from "./state.js";

const ZONES_TIMEOUT_MS = 60000;

/** Return the `zones` of the map `id`, with their `zoneNoun` and `changeUnit`. */
export async function fetchZones(id) {
  const table = await request("viewer/zones", { query: { id }, timeout: ZONES_TIMEOUT_MS });
  const { columns, rings, centres } = table;
  const columnEntries = Object.entries(columns);
  const zones = columns.id.map((_, index) => {
    const [longitude, latitude] = centres[index];
    const centre = latitude === undefined ? null : L.latLng(latitude, longitude);
    const zone = { rings: rings[index], centre, ...computeExtent(rings[index]) };
    for (const [name, values] of columnEntries) zone[name] = values[index];
    return zone;
  });
  return { zones, zoneNoun: table.noun, changeUnit: table.change_unit };
}

/** Return the limits of `rings` in degrees. Without rings, they contain no position. */
function computeExtent(rings) {
  const extent = { west: Infinity, south: Infinity, east: -Infinity, north: -Infinity };
  for (const ring of rings) {
    for (let index = 0; index < ring.length; index += 2) {
      extent.west = Math.min(extent.west, ring[index]);
      extent.east = Math.max(extent.east, ring[index]);
      extent.south = Math.min(extent.south, ring[index + 1]);
      extent.north = Math.max(extent.north, ring[index + 1]);
    }
  }
  return extent;
}

/** Return the zones whose extent intersects the LatLngBounds `bounds`. */
export function findZonesIn(bounds) {
  const { lng: west, lat: south } = bounds.getSouthWest();
  const { lng: east, lat: north } = bounds.getNorthEast();
  return state.zones.filter(
    (zone) => zone.west <= east && zone.east >= west && zone.south <= north && zone.north >= south,
  );
}

/** Return whether the outline of `zone` contains a position, by the even-odd rule. */
function containsPosition(zone, { lng, lat }) {
  let isInside = false;
  for (const ring of zone.rings) {
    for (let index = 2; index < ring.length; index += 2) {
      const [x0, y0, x1, y1] = ring.slice(index - 2, index + 2);
      if (y0 > lat !== y1 > lat && lng < x0 + ((lat - y0) * (x1 - x0)) / (y1 - y0)) isInside = !isInside;
    }
  }
  return isInside;
}

/** Return the smallest zone that contains `latLng`, or null. */
export function findZoneAt(latLng) {
  const getArea = (zone) => (zone.east - zone.west) * (zone.north - zone.south);
  const zones = findZonesIn(L.latLngBounds(latLng, latLng)).filter((zone) => containsPosition(zone, latLng));
  return zones.sort((first, second) => getArea(first) - getArea(second))[0] ?? null;
}

/** Return a number that is lower the more `zone` fell, or null. A zone that lost plants fell most. */
export const getChangeRank = (zone) => (zone.marked === "lost" ? -Number.MAX_VALUE : (zone.change ?? null));

/**
 * Return a number that is lower the worse `zone` is, or null if that is unknown.
 * A zone that has lost all its plants is the worst. The mean of an "under X" zone is a rank below X, so it sorts as it is.
 */
export const getZoneRank = (zone) => zone.mean ?? (zone.cover === 0 ? -Number.MAX_VALUE : null);
