// Lets the page survive a reload while the server is out of reach.

import { buildUrl, on, state } from "../viewer/api.js";
import { serialise } from "./store.js";

const WORKER_URL = new URL("service_worker.js", import.meta.url);
const MAP_PATHS = ["viewer/state", "viewer/map", "viewer/zones"];

export async function storePageForReload() {
  // A browser refuses the worker under a certificate that it does not trust. A reload would then leave no page.
  addEventListener("beforeunload", (event) => {
    if (!state.isOnline && !navigator.serviceWorker?.controller) event.preventDefault();
  });
  navigator.serviceWorker?.addEventListener("controllerchange", storeResources);
  on("map", storeResources);
  await navigator.serviceWorker?.register(WORKER_URL, { scope: "./" }).catch((error) => console.info(error.message));
}

/** Fetch what has not passed through the worker, since it was requested before the worker took control. */
const storeResources = serialise(async () => {
  if (!navigator.serviceWorker?.controller || !state.map) return;
  const resources = performance.getEntriesByType("resource").map(({ name }) => name);
  const mapUrls = MAP_PATHS.map((path) => buildUrl(path, { id: state.map.id }));
  const isStorable = (url) => !new URL(url).pathname.includes("/app/");
  const urls = new Set([location.href, ...resources.filter(isStorable), ...mapUrls]);
  await Promise.allSettled([...urls].map(async (url) => (await caches.match(url)) ?? (await fetch(url)).blob()));
  document.body.dataset.stored = "true";
});
