// Stores the page and the viewer's responses, and replays them while the server is out of reach.
// The app's own requests bypass it: store.js and walk.js keep their responses, also where no worker is allowed.

const PAGE_CACHE = "spadmap-page";
const TILE_CACHE = "spadmap-tiles";
const MAX_TILE_COUNT = 1500;
const PRUNE_INTERVAL = 100; // stored tiles
const TIMEOUT_MS = 5000; // at the edge of a network's range, a request hangs instead of failing
const STORED_PATHS = /^(|static\/.*|viewer\/(state|map|zones|tile|ground-tile))$/;

let isUnreachable = false;
let storedTileCount = 0;

addEventListener("install", () => skipWaiting());
addEventListener("activate", (event) => event.waitUntil(clients.claim()));
addEventListener("fetch", (event) => {
  const path = event.request.url.slice(registration.scope.length).split(/[?#]/)[0];
  if (event.request.method === "GET" && STORED_PATHS.test(path)) event.respondWith(respond(event, path));
});

async function respond(event, path) {
  const isProbe = path === "" || path === "viewer/state"; // these find out whether the server is in reach
  const stored = await caches.match(event.request.url, { ignoreVary: true });
  if (stored && isUnreachable && !isProbe) return stored;
  const fetched = fetchAndStore(event.request, path);
  if (!stored) return fetched;
  const timeout = new Promise((_, reject) => isProbe && setTimeout(reject, TIMEOUT_MS));
  try {
    const response = await Promise.race([fetched, timeout]);
    isUnreachable = false;
    return response;
  } catch {
    isUnreachable = true;
    return new Response(stored.body, { status: stored.status, headers: [...stored.headers, ["X-From-Cache", "1"]] });
  }
}

async function fetchAndStore(request, path) {
  const response = await fetch(request);
  if (response.ok) await storeResponse(new URL(request.url), path, response).catch(console.info); // as when storage is full
  return response;
}

async function storeResponse(url, path, response) {
  const isTile = path.endsWith("tile");
  const cache = await caches.open(isTile ? TILE_CACHE : PAGE_CACHE);
  await cache.put(url, response.clone());
  if (path === "viewer/state") {
    url.searchParams.delete("id"); // a page's first poll names no map
    await cache.put(url, response.clone());
  }
  if (isTile && storedTileCount++ % PRUNE_INTERVAL === 0) {
    for (const key of (await cache.keys()).slice(0, -MAX_TILE_COUNT)) await cache.delete(key);
  }
}
