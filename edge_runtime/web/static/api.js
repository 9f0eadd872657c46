// What the modules of a PageExtension may import. The viewer's other modules are internal.
export { createElement } from "./dom.js";
export { capitalise, formatCount, formatNumber } from "./format.js";
export { L, map, toLatLng, toPosition } from "./leaflet_map.js";
export { showNotice } from "./notices.js";
export { addPanel, setSheet, showPanel } from "./panels.js";
export { describeBearing, watchPosition } from "./position.js";
export { RequestError, buildUrl, request } from "./requests.js";
export { captureTaps, selectZone } from "./selection.js";
export { refresh, showMap } from "./session.js";
export { emit, on, state } from "./state.js";
