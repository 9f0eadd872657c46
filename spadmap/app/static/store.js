// The server's state of the project and of its jobs, and this browser's own storage.
// The app adds the events "project", "jobs", "outbox" and "walk" to the viewer's.

import { emit, on, refresh, request, showNotice } from "../viewer/api.js";

const JOB_POLL_MS = 500;
const RETRY_MS = 3000;
const LOAD_TIMEOUT_MS = 30000;
const PROJECT_KEY = "spadmap-app:project";

/** `project` and `jobs` are the responses of app/project and app/jobs. `project` is null until it is known. */
export const store = { project: null, jobs: [] };

let jobTimer = 0;

/** Return the storage key of `name`. It has the project's id, as another project may later use this address. */
export const getStorageKey = (name) => `spadmap-app:${store.project.id}:${name}`;
export const readStored = (name) => JSON.parse(localStorage.getItem(getStorageKey(name)));
export const writeStored = (name, value) => localStorage.setItem(getStorageKey(name), JSON.stringify(value));
export const removeStored = (name) => localStorage.removeItem(getStorageKey(name));

export const isActive = (job) => job.state === "queued" || job.state === "running";
export const isUpdating = () =>
  store.project.is_pending || store.jobs.some((job) => job.kind === "update" && isActive(job));

/** Return a function that runs `load` once at a time, again if it was called meanwhile, and again after a failure. */
export function serialise(load) {
  let running = null;
  let isStale = false;
  let retryTimer = 0;

  async function runUntilCurrent() {
    clearTimeout(retryTimer);
    while (isStale) {
      isStale = false;
      try {
        await load();
      } catch (error) {
        if (error.status === undefined) reportError(error);
        retryTimer = setTimeout(schedule, RETRY_MS);
        break;
      }
    }
    running = null;
  }

  function schedule() {
    isStale = true;
    running ??= runUntilCurrent();
    return running;
  }

  return schedule;
}

const loadJobs = serialise(async () => {
  clearTimeout(jobTimer);
  store.jobs = await request("app/jobs");
  if (store.project) emit("jobs");
  if (store.jobs.some(isActive)) jobTimer = setTimeout(loadJobs, JOB_POLL_MS);
});

const loadProject = serialise(async () => {
  let project;
  try {
    project = await request("app/project", { timeout: LOAD_TIMEOUT_MS });
  } catch (error) {
    if (error.status) showNotice(error.message, { level: "error", key: "project" });
    else restoreProject();
    throw error;
  }
  const isOtherProject = store.project && store.project.id !== project.id;
  localStorage.setItem(PROJECT_KEY, JSON.stringify(project));
  if (isOtherProject) location.reload();
  else setProject(project);
});

/** Start from the project that was last seen, if the page has been loaded out of reach. */
function restoreProject() {
  const project = JSON.parse(localStorage.getItem(PROJECT_KEY));
  if (project && !store.project) setProject(project);
}

function setProject(project) {
  store.project = project;
  emit("project");
  emit("jobs");
}

/** Load the jobs and the project again. */
export function reloadStore() {
  return Promise.all([loadJobs(), loadProject()]);
}

/** Send a request that changes the project, and load the result. Show any error, and return null after one. */
export async function sendChange(path, options) {
  try {
    const response = await request(path, { timeout: LOAD_TIMEOUT_MS, ...options });
    refresh();
    await reloadStore();
    return response ?? {};
  } catch (error) {
    showNotice(describeError(error), { level: "error", key: "change" });
    return null;
  }
}

export function describeError(error) {
  return error.status === 0 ? "The computer did not answer. Try again when it is in reach." : error.message;
}

export function startStore() {
  on("change", reloadStore);
  on("connection", (isOnline) => (isOnline ? reloadStore() : restoreProject()));
  reloadStore();
}
