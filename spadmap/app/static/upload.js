// Sends the files that the user chose or dropped. A selection is a list of {path, file}.

import { buildUrl, request } from "../viewer/api.js";

const PARALLEL_REQUEST_COUNT = 3;
const MAX_ATTEMPT_COUNT = 20; // of one file, so a minute out of reach is survived
const RETRY_MS = 3000;
const DECLARATION_TIMEOUT_MS = 60000;

/** Return the selection of an <input type="file">. */
export function listChosenFiles(input) {
  return [...input.files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));
}

/** Return the selection of a drop, with the contents of its directories. */
export async function listDroppedFiles(dataTransfer) {
  const items = [...dataTransfer.items].filter((item) => item.kind === "file");
  const lists = items.map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry ? listEntryFiles(entry) : [{ path: item.getAsFile().name, file: item.getAsFile() }];
  });
  return (await Promise.all(lists)).flat();
}

async function listEntryFiles(entry) {
  if (entry.isFile) return [{ path: entry.fullPath.slice(1), file: await new Promise(entry.file.bind(entry)) }];
  const reader = entry.createReader();
  const files = [];
  for (;;) {
    const children = await new Promise(reader.readEntries.bind(reader)); // at most 100 at a time
    if (!children.length) return files;
    for (const child of children) files.push(...(await listEntryFiles(child)));
  }
}

/**
 * Upload `selection`, and have the server add it with the options `answers`.
 * `onProgress` gets the sent and total bytes. After an error or an abort by `signal`, the server's copies are deleted.
 */
export async function uploadSelection(selection, answers, onProgress, signal) {
  const json = selection.map(({ path, file }) => ({ path, size: file.size }));
  const { id, indices } = await request("app/uploads", { method: "POST", json, timeout: DECLARATION_TIMEOUT_MS });
  const totalBytes = indices.reduce((sum, index) => sum + selection[index].file.size, 0);
  const pendingIndices = indices.toReversed();
  const failure = new AbortController();
  let sentBytes = 0;

  async function sendPendingFiles() {
    while (pendingIndices.length) {
      const index = pendingIndices.pop();
      let fileBytes = 0;
      const countBytes = (byteCount) => {
        sentBytes += byteCount - fileBytes;
        fileBytes = byteCount;
        onProgress(sentBytes, totalBytes);
      };
      const url = buildUrl(`app/uploads/${id}/files/${index}`);
      const send = () => sendFile(url, selection[index], countBytes, AbortSignal.any([signal, failure.signal]));
      await retryWhileUnreachable(send);
    }
  }

  try {
    await Promise.all(Array.from({ length: PARALLEL_REQUEST_COUNT }, sendPendingFiles));
    await retryWhileUnreachable(() => request(`app/uploads/${id}/add`, { method: "POST", json: answers }));
  } catch (error) {
    failure.abort();
    request(`app/jobs/${id}`, { method: "DELETE" }).catch(() => {}); // out of reach, the server's timeout removes them
    throw error;
  }
}

async function retryWhileUnreachable(send) {
  for (let attempt = 1; ; attempt++) {
    try {
      return await send();
    } catch (error) {
      if (error.status !== 0 || attempt === MAX_ATTEMPT_COUNT) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

/** Send one file by XMLHttpRequest, since fetch reports no upload progress. */
async function sendFile(url, { path, file }, onProgress, signal) {
  await file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => {
      throw new Error(`${path} can no longer be read. Is the card still in the computer?`);
    });
  signal.throwIfAborted();
  const transfer = new XMLHttpRequest();
  await new Promise((resolve) => {
    signal.onabort = () => transfer.abort();
    transfer.upload.onprogress = (event) => onProgress(event.loaded);
    transfer.onloadend = resolve;
    transfer.open("PUT", url);
    transfer.responseType = "json";
    transfer.send(file);
  });
  signal.throwIfAborted();
  if (transfer.status !== 204) {
    throw Object.assign(new Error(transfer.response?.detail ?? `${path} was not received.`), {
      status: transfer.status,
    });
  }
}
