// A card for each background job: its progress, its result, or the question that it needs answered.

import { createElement, on } from "../viewer/api.js";
import {
  createAlert,
  createButton,
  createCard,
  createHint,
  createProgress,
  createRow,
  renderOnChange,
  setProgress,
} from "./elements.js";
import { createForm, createOptionFields, createSubmitButton } from "./forms.js";
import { isActive, sendChange, store } from "./store.js";

export const STEP_LABELS = {
  reading: "Reading the files",
  reflectance: "Calibrating and joining the images",
  alignment: "Aligning the dates",
  "base-map": "Making the first map",
  outlines: "Finding the trees and rows",
  plots: "Applying the edits",
  readings: "Looking up the readings",
  model: "Fitting the model",
  map: "Making the map",
  plan: "Choosing the plants to measure",
  zones: "Measuring each outline",
  change: "Comparing the dates",
  prescription: "Writing the prescription",
  tables: "Writing the tables",
  report: "Writing the report",
};

const dismissJob = (job) => sendChange(`app/jobs/${job.id}`, { method: "DELETE" });

/** Return an element that keeps a card for each job for which `isShown` is true. `describeTitle` gives its heading. */
export function createJobList(isShown, describeTitle) {
  const list = createElement("div", { className: "stack app-jobs" });
  const cards = new Map();
  on("jobs", () => {
    const jobs = store.jobs.filter(isShown);
    for (const [id, card] of cards) {
      if (jobs.some((job) => job.id === id)) continue;
      card.remove();
      cards.delete(id);
    }
    for (const job of jobs) {
      if (!cards.has(job.id)) cards.set(job.id, list.appendChild(createCard()));
      renderCard(cards.get(job.id), job, describeTitle(job));
    }
  });
  return list;
}

function renderCard(card, job, title) {
  renderOnChange(card, [title, job.message, job.fields, job.answers], () => [
    createElement("strong", {}, title),
    ...(isActive(job) ? createProgressView(job) : job.fields ? createQuestionView(job) : createResultView(job)),
  ]);
  card.dataset.state = job.fields ? "question" : job.state;
  if (!isActive(job)) return;
  setProgress(card.querySelector("progress"), job.fraction || null);
  card.querySelector(".hint").textContent = `${STEP_LABELS[job.step] ?? (job.step || "Waiting")}…`;
}

function createProgressView(job) {
  const cancelButton = job.kind === "update" ? "" : createButton("Cancel", () => dismissJob(job), "quiet");
  return [createProgress(null), createElement("div", { className: "app-split" }, createHint(), cancelButton)];
}

function createResultView(job) {
  const message = job.state === "failed" ? createAlert(job.message) : createElement("p", {}, job.message);
  return [message, createRow(createButton("Close", () => dismissJob(job)))];
}

function createQuestionView(job) {
  const retry = (answers) => sendChange(`app/uploads/${job.id}/add`, { method: "POST", json: answers });
  const buttons = createRow(
    createSubmitButton("Continue"),
    createButton("Discard the files", () => dismissJob(job), "quiet"),
  );
  return [
    createElement("p", { role: "alert" }, job.message),
    createForm(retry, ...createOptionFields(job.fields, job.answers), buttons),
  ];
}
