// Fetches tiles, a few at a time, and keeps them in memory: a browser caches nothing under a self-signed certificate.
import { fetchContent } from "./requests.js";

const MAX_CONCURRENT_REQUESTS = 4; // of a browser's six connections, so that a tap or a poll does not wait
const MAX_CACHED_TILES = 3000;
const TILE_TIMEOUT_MS = 30000;

const cache = new Map(); // in order of last use
const waitingRequests = [];
let activeRequestCount = 0;

const getCacheKey = (path, query) => `${path}?${new URLSearchParams(query)}`;

/** Return the tile's image file if it was loaded before. An empty Blob is a tile that shows nothing. */
export function getCachedTile(path, query) {
  const key = getCacheKey(path, query);
  const content = cache.get(key);
  if (cache.delete(key)) cache.set(key, content);
  return content;
}

async function acquireConnection() {
  if (activeRequestCount < MAX_CONCURRENT_REQUESTS) activeRequestCount++;
  else await new Promise((resolve) => waitingRequests.push(resolve));
}

function releaseConnection() {
  if (waitingRequests.length) waitingRequests.shift()();
  else activeRequestCount--;
}

/** Return the tile's image file. `signal` cancels a request that has not started, since a started one is worth keeping. */
export async function loadTile(path, query, signal) {
  const cachedContent = getCachedTile(path, query);
  if (cachedContent) return cachedContent;
  await acquireConnection();
  try {
    signal.throwIfAborted();
    const { content } = await fetchContent(path, { query, timeout: TILE_TIMEOUT_MS });
    cache.set(getCacheKey(path, query), content);
    if (cache.size > MAX_CACHED_TILES) cache.delete(cache.keys().next().value);
    return content;
  } finally {
    releaseConnection();
  }
}
