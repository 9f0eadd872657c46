// The panel "Project": the next step, adding files, and the list of surveys.

import {
  addPanel,
  createElement,
  formatCount,
  on,
  setSheet,
  showMap,
  showNotice,
  showPanel,
  state,
} from "../viewer/api.js";
import { createAddCard } from "./add_card.js";
import {
  createAlert,
  createBadge,
  createButton,
  createDisclosure,
  createHeading,
  createHint,
  createNotes,
  createRow,
  createStack,
  renderOnChange,
} from "./elements.js";
import { createField, createForm, createSubmitButton } from "./forms.js";
import { STEP_LABELS, createJobList } from "./job_cards.js";
import { findNextStep } from "./next_step.js";
import { isActive, readStored, sendChange, store, writeStored } from "./store.js";

const WELCOME_STEPS = [
  ["Add a flight or a scan", "Drop its folder here. You get a map of where the plants are pale."],
  ["Take a few readings", "Your phone leads you to the plants, and the map turns into SPAD."],
  ["Take the results", "A prescription for the spreader, a table, and a report."],
];

export function addProjectPanel() {
  const nextStep = createElement("section", { id: "next-step", className: "card stack app-next-step" });
  const problems = createElement("div", { id: "project-problems", className: "stack" });
  const surveys = createElement("div", { id: "surveys", className: "stack" });
  const titleForm = createForm(({ title = null }) => sendChange("app/settings", { method: "PATCH", json: { title } }));
  const { addCard, uploadList } = createAddCard();
  const jobList = createJobList((job) => job.kind !== "deploy" && job.state !== "done", describeJob);
  const settings = createDisclosure("Project name", titleForm);
  const panel = addPanel({ id: "project", title: "Project", order: 5 });
  panel.append(createStack(uploadList, jobList, nextStep, problems, createHeading("Add"), addCard, surveys, settings));

  function render() {
    const { project } = store;
    const step = findNextStep(project, store.jobs);
    renderOnChange(nextStep, step, () => createNextStep(step));
    renderOnChange(problems, [project.failures, project.notes], () => createProblems(project));
    renderOnChange(surveys, [project.surveys, state.map?.id], () => createSurveyList(project.surveys));
    renderOnChange(titleForm, project.title, () => [
      createField({ name: "title", label: "Name on the page and the report" }, project.title),
      createRow(createSubmitButton("Rename", "")),
    ]);
  }

  on("jobs", render);
  on("map", () => store.project && render());
  showWelcomeWithoutMap();
  restorePanel();
  announceFinishedJobs();
}

function describeJob(job) {
  if (job.kind === "update") return isActive(job) ? job.title : "The update failed";
  if (isActive(job)) return `Adding ${job.title}`;
  return job.fields ? `${job.title} needs an answer` : `${job.title} was not added`;
}

function createNextStep(step) {
  if (!step) return [];
  return [
    createElement("h2", {}, step.title),
    createElement("p", {}, step.text),
    step.panel && createRow(createButton(step.label, () => openLatestSurvey(step.panel), "primary")),
  ];
}

function openLatestSurvey(panelId) {
  const { id } = store.project.surveys.at(-1);
  if (state.map?.id !== id) showMap(id);
  showPanel(panelId);
}

function createProblems({ failures, notes }) {
  const alerts = failures.map(({ step, survey, message }) =>
    createAlert(`${STEP_LABELS[step] ?? step}${survey ? ` for ${survey}` : ""} failed. ${message}`),
  );
  return [
    ...alerts,
    notes.length && createDisclosure(`${formatCount(notes.length, "note")} on the results`, createNotes(notes)),
  ];
}

function createSurveyList(surveys) {
  if (!surveys.length) return [];
  return [
    createHeading("Surveys"),
    createElement("ul", { className: "list" }, ...surveys.toReversed().map(createSurveyItem)),
  ];
}

function createSurveyItem(survey) {
  const description = createElement(
    "span",
    { className: "app-grow" },
    createElement("strong", {}, survey.id),
    createElement("span", { className: "hint" }, `${formatCount(survey.reading_count, "reading")} · ${survey.source}`),
  );
  const properties = {
    disabled: !survey.has_map,
    onclick: () => showMap(survey.id),
    "aria-current": String(survey.id === state.map?.id),
  };
  return createElement(
    "li",
    { className: "app-item" },
    createElement("button", properties, description, createSurveyBadge(survey)),
    createButton("Remove", () => removeSurvey(survey), "quiet", { "aria-label": `Remove the survey ${survey.id}` }),
  );
}

function createSurveyBadge(survey) {
  if (survey.state === "pending") return createBadge("updating");
  if (!survey.has_map) return createBadge("failed", "error");
  if (survey.verdict === "unfit" || survey.verdict === "empty") return createBadge(survey.verdict, "error");
  return survey.is_ranking ? createBadge("ranking", "caution") : createBadge(survey.unit || "mapped", "ok");
}

async function removeSurvey(survey) {
  if (!confirm(`Remove the survey ${survey.id} and its maps from the project? Your original files are not touched.`))
    return;
  const nextSurvey = store.project.surveys.findLast((other) => other.has_map && other.id !== survey.id);
  if (nextSurvey && state.map?.id === survey.id) await showMap(nextSurvey.id);
  sendChange("app/surveys", { method: "DELETE", query: { survey: survey.id } });
}

/** Explain the steps where the map will be. A phone gives that space to the panel instead. */
function showWelcomeWithoutMap() {
  const steps = WELCOME_STEPS.map(([title, text]) =>
    createElement("li", {}, createElement("strong", {}, title), createHint(text)),
  );
  const welcome = createElement("ol", { id: "welcome", hidden: true }, steps);
  document.getElementById("placeholder").before(welcome);
  on("project", () => {
    const hasMap = store.project.surveys.some((survey) => survey.has_map);
    if (welcome.hidden !== hasMap) setSheet(hasMap ? "half" : "full");
    welcome.hidden = hasMap;
  });
}

/** Open the panel that was last used, so that a reload in the field returns to the walk. */
function restorePanel() {
  let isFirstLoad = true;
  on("project", () => {
    if (isFirstLoad) showPanel(readStored("panel") ?? "project");
    isFirstLoad = false;
  });
  on("panel", (id) => store.project && writeStored("panel", id));
}

/** Show a notice when an add ends, since the user may be in another panel by then. */
function announceFinishedJobs() {
  let states = null;
  on("jobs", () => {
    const addJobs = store.jobs.filter((job) => job.kind === "add");
    const finishedJobs = addJobs.filter((job) => states && states.get(job.id) !== job.state && job.state === "done");
    for (const job of finishedJobs) showNotice(job.message, { level: "ok", key: "added" });
    states = new Map(addJobs.map((job) => [job.id, job.state]));
  });
}
