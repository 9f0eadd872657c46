// Operations on readings, which stay in this browser's storage until the server has confirmed them.
//
// An operation is {id, sequence, survey, reading_id, reading, refusal}, where a null `reading` deletes. Each has its own
// storage key, so that tabs cannot overwrite each other's. The server applies an id once, so a repeat is harmless.

import { emit, on, request, showNotice } from "../viewer/api.js";
import { getStorageKey, removeStored, serialise, store, writeStored } from "./store.js";

const KEY_PREFIX = "operation:";
const BAD_REQUEST = 400;

/** Return 32 random hexadecimal digits. crypto.randomUUID is absent from a page that is not encrypted. */
export function createId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Return the unconfirmed operations, oldest first. */
export function listOperations() {
  const prefix = getStorageKey(KEY_PREFIX);
  return Object.entries(localStorage)
    .filter(([key]) => key.startsWith(prefix))
    .map(([, text]) => JSON.parse(text))
    .sort((first, second) => first.sequence - second.sequence);
}

/** Store an operation, and start sending it. It throws if the browser cannot store it. */
export function queueOperation(surveyId, readingId, reading) {
  const operations = listOperations();
  const sequence = (operations.at(-1)?.sequence ?? 0) + 1;
  const operation = { id: createId(), sequence, survey: surveyId, reading_id: readingId, reading };
  writeStored(KEY_PREFIX + operation.id, operation);
  for (const earlier of operations) {
    if (earlier.refusal && earlier.reading_id === readingId) removeStored(KEY_PREFIX + earlier.id);
  }
  emit("outbox");
  sendOperations();
}

/** A refused operation is tried again too, since its cause may have been on the server. */
const sendOperations = serialise(async () => {
  for (const operation of listOperations()) {
    const { id, reading_id, reading } = operation;
    try {
      await request("app/readings", { method: "POST", json: { id, project: store.project.id, reading_id, reading } });
      removeStored(KEY_PREFIX + id);
      emit("outbox", operation);
    } catch (error) {
      if (error.status !== BAD_REQUEST) throw error;
      setRefusal(operation, error.message);
    }
  }
});

/** Keep a refused reading for the user to correct, unless a later operation has replaced it. */
function setRefusal(operation, refusal) {
  if (!operation.refusal) showNotice(`A reading was refused. ${refusal}`, { level: "error", key: "refusal" });
  const isLatest = listOperations().findLast((other) => other.reading_id === operation.reading_id)?.id === operation.id;
  if (isLatest && operation.reading) writeStored(KEY_PREFIX + operation.id, { ...operation, refusal });
  else removeStored(KEY_PREFIX + operation.id);
  emit("outbox");
}

export function startOutbox() {
  on("project", sendOperations);
  on("connection", (isOnline) => isOnline && store.project && sendOperations());
  addEventListener("storage", () => store.project && emit("outbox"));
}
