// A Leaflet layer of tiles. A tile that fails shows part of a coarser one, and is requested until it arrives.
import { createElement } from "./dom.js";
import { L } from "./leaflet_map.js";
import { showNotice } from "./notices.js";
import { getCachedTile, loadTile } from "./tile_loader.js";

const TILE_SIZE = 256;
const RETRY_DELAY_MS = 2000;
const MAX_ENLARGEMENT_LEVELS = 8; // of a coarser tile, which then contributes one pixel
const ZOOM_OFFSET = devicePixelRatio >= 1.5 ? 1 : 0; // a dense screen shows the next level at half size

const failedTiles = new Set();
let dismissFailureNotice;

function setTileFailed(canvas, hasFailed) {
  if (hasFailed) failedTiles.add(canvas);
  else failedTiles.delete(canvas);
  if (failedTiles.size) {
    const text = "Part of the map could not be loaded. Trying again.";
    dismissFailureNotice ??= showNotice(text, { level: "caution", duration: 0 });
  } else {
    dismissFailureNotice?.();
    dismissFailureNotice = undefined;
  }
}

/** Fill `canvas` with the square of the image file `content` at (`left`, `top`) that is `size` pixels wide. */
async function drawTile(canvas, content, left = 0, top = 0, size = TILE_SIZE) {
  const bitmap = content.size ? await createImageBitmap(content) : null;
  const context = canvas.getContext("2d");
  context.clearRect(0, 0, TILE_SIZE, TILE_SIZE);
  if (bitmap) context.drawImage(bitmap, left, top, size, size, 0, 0, TILE_SIZE, TILE_SIZE);
  bitmap?.close();
}

export const TileLayer = L.GridLayer.extend({
  /** The tiles come from `path` with `query`. `options.finestZoom` is the highest level to request. */
  initialize(path, query, options) {
    const tileSize = TILE_SIZE / 2 ** ZOOM_OFFSET;
    const maxNativeZoom = options.finestZoom - ZOOM_OFFSET;
    L.setOptions(this, { ...options, tileSize, maxNativeZoom, noWrap: true, updateWhenIdle: false });
    this.path = path;
    this.query = query;
    this.on("tileunload", ({ tile }) => {
      tile.abortController.abort();
      setTileFailed(tile, false);
    });
  },

  createTile({ x, y, z }, done) {
    const abortController = new AbortController();
    const canvas = createElement("canvas", { width: TILE_SIZE, height: TILE_SIZE, abortController });
    this.fillTile(canvas, { zoom: z + ZOOM_OFFSET, x, y }).then(() => {
      if (!abortController.signal.aborted) done(null, canvas);
    });
    return canvas;
  },

  async fillTile(canvas, tile) {
    const { signal } = canvas.abortController;
    try {
      await drawTile(canvas, await loadTile(this.path, { ...this.query, ...tile }, signal));
      setTileFailed(canvas, false);
    } catch {
      if (signal.aborted) return;
      setTileFailed(canvas, true);
      await this.drawCoarserTile(canvas, tile);
      setTimeout(() => this.fillTile(canvas, tile), RETRY_DELAY_MS);
    }
  },

  async drawCoarserTile(canvas, { zoom, x, y }) {
    for (let levelCount = 1; levelCount <= MAX_ENLARGEMENT_LEVELS; levelCount++) {
      const factor = 2 ** levelCount;
      const parent = { zoom: zoom - levelCount, x: Math.floor(x / factor), y: Math.floor(y / factor) };
      const content = getCachedTile(this.path, { ...this.query, ...parent });
      const size = TILE_SIZE / factor;
      if (content)
        return drawTile(canvas, content, (x - parent.x * factor) * size, (y - parent.y * factor) * size, size);
    }
  },
});
