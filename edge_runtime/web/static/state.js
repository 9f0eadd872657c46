// The state that the modules share, and the events that announce its changes.

export const state = {
  map: null, // the response of viewer/map
  zones: [],
  zoneNoun: "plot",
  changeUnit: "", // empty if it is the unit of the map
  selectedZone: null,
  mark: null, // the LatLng that was tapped
  userPosition: null,
  isOnline: true,
  isViewMoved: false, // whether the user has panned or zoomed since the whole map was shown
};

const events = new EventTarget();

/** Call `handler` with the value of each event `name`. Return a function that unsubscribes. */
export function on(name, handler) {
  const listener = (event) => handler(event.detail);
  events.addEventListener(name, listener);
  return () => events.removeEventListener(name, listener);
}

export function emit(name, value) {
  events.dispatchEvent(new CustomEvent(name, { detail: value }));
}
