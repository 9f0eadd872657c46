// The panel "Readings": the plant to measure, the error so far, and the list of readings.

import {
  addPanel,
  captureTaps,
  createElement,
  formatCount,
  on,
  selectZone,
  showNotice,
  state,
  toPosition,
  watchPosition,
} from "../viewer/api.js";
import { createAccuracyView } from "./accuracy_card.js";
import {
  createBadge,
  createButton,
  createCard,
  createDisclosure,
  createHeading,
  createHint,
  createRow,
  createStack,
  renderOnChange,
} from "./elements.js";
import { createField, createForm, createSubmitButton } from "./forms.js";
import { computeMean } from "./leaf_values.js";
import { listOperations, queueOperation } from "./outbox.js";
import { createPhoneCard } from "./phone_card.js";
import { sendChange, store } from "./store.js";
import { TargetCard } from "./target_card.js";
import { describeTarget, isLeafScan, isMeasured, isSameTarget, listPlannedTargets, startWalk, walk } from "./walk.js";
import { WalkLayer } from "./walk_layer.js";

const DAY_MILLISECONDS = 86_400_000;
const NO_SURVEY_HINT = "Once there is a map, the app leads you to the plants that are worth measuring.";
const NO_POSITION_HINT = "This map has no position, so a reading cannot be located on it. Add a georeferenced survey.";
const SAMPLED_ZONE_NOUNS = ["tree", "plot"]; // in a row segment, a cell or a block, a reading is of the tapped position

export function addReadingsPanel() {
  const card = new TargetCard(() => render());
  const layer = new WalkLayer((target) => card.chooseTarget(target));
  const emptyHint = createHint(NO_SURVEY_HINT);
  const ageWarning = createElement("p", { id: "survey-age", className: "app-question" });
  const waiting = createElement("div", { id: "waiting", role: "status" });
  const targetGrid = createElement("div", { id: "target-grid", className: "app-grid" });
  const accuracy = Object.assign(createCard(), { id: "accuracy" });
  const readingList = createElement("div", { id: "reading-list", className: "stack" });
  const planForm = createForm(({ count = null }) =>
    sendChange("app/settings", { method: "PATCH", json: { plan: { count } } }),
  );
  const planSettings = createDisclosure("Size of the plan", planForm);
  const content = createStack(
    ageWarning,
    card.element,
    waiting,
    targetGrid,
    accuracy,
    createPhoneCard(),
    planSettings,
    readingList,
  );
  let releaseTaps = null; // set while the panel is open
  let hadPosition = false;

  function render() {
    const isWalkable = Boolean(walk.survey) && (isLeafScan() || state.map.is_georeferenced);
    emptyHint.textContent = walk.survey ? NO_POSITION_HINT : NO_SURVEY_HINT;
    emptyHint.hidden = isWalkable;
    content.hidden = !isWalkable;
    if (isWalkable) {
      card.update();
      planSettings.hidden = isLeafScan();
      renderAgeWarning(ageWarning);
      renderWaiting(waiting);
      renderTargetGrid(targetGrid, card);
      renderAccuracy(accuracy);
      renderOnChange(planForm, store.project.plan_count, createPlanFields);
      renderOnChange(readingList, [walk.readings, store.project.accuracy.unused], () => createReadingList(card));
    }
    layer.draw(card.target);
  }

  function handleTap(latLng, zone) {
    if (content.hidden) return;
    const [longitude, latitude] = toPosition(latLng);
    if (isLeafScan()) return zone && card.chooseTarget({ leaf: Number(zone.id) });
    const isWholeZone = zone && SAMPLED_ZONE_NOUNS.includes(state.zoneNoun);
    card.chooseTarget(isWholeZone ? { plot: zone.id, longitude, latitude } : { longitude, latitude });
  }

  function onShow() {
    if (walk.survey && state.selectedZone?.centre) handleTap(state.selectedZone.centre, state.selectedZone);
    selectZone(null);
    releaseTaps ??= captureTaps(handleTap);
    layer.setVisible(true);
    navigator.permissions
      ?.query({ name: "geolocation" })
      .then((permission) => permission.state === "granted" && watchPosition());
  }

  function onHide() {
    releaseTaps?.();
    releaseTaps = null;
    layer.setVisible(false);
  }

  addPanel({ id: "readings", title: "Readings", order: 7, onShow, onHide }).append(emptyHint, content);
  content.hidden = true;
  on("walk", render);
  on("position", () => {
    if (walk.survey) card.renderDirection();
    if (walk.survey && releaseTaps && state.userPosition && !hadPosition) card.revealTarget();
    hadPosition ||= Boolean(state.userPosition);
    layer.draw(card.target);
  });
  startWalk();
}

function createPlanFields() {
  const field = {
    name: "count",
    label: "Plants in the plan",
    type: "number",
    hint: "10 to 30 is usual. The readings that you have taken stay.",
  };
  return [createField(field, store.project.plan_count), createRow(createSubmitButton("Plan again", ""))];
}

/** Until an update has said which readings are usable, all of them count. */
function renderAccuracy(element) {
  const { accuracy, surveys, is_pending: isPending } = store.project;
  const otherCount = surveys.reduce((sum, survey) => sum + (survey === walk.survey ? 0 : survey.reading_count), 0);
  const isFitCurrent = !isPending && walk.readings.length === walk.survey.reading_count;
  const count = isFitCurrent ? accuracy.reading_count : otherCount + walk.readings.length;
  renderOnChange(element, [accuracy, count], () => createAccuracyView(accuracy, count));
}

/** A reading is stored for the survey on the map, which the crop may have outgrown. */
function renderAgeWarning(element) {
  const dayCount = Math.floor((Date.now() - Date.parse(walk.survey.date)) / DAY_MILLISECONDS);
  element.hidden = isLeafScan() || !(dayCount > walk.max_day_difference);
  element.textContent = `This survey is ${formatCount(dayCount, "day")} old. Enter only readings that were taken within ${walk.max_day_difference} days of it.`;
}

function renderWaiting(element) {
  const count = listOperations().filter((operation) => !operation.refusal).length;
  const text = `${formatCount(count, "change is", "changes are")} waiting on this device, and will be sent when the computer is in reach.`;
  renderOnChange(element, count, () => [count && createElement("p", { className: "app-question" }, text)]);
}

/** Show a button for each point of the plan, or for each leaf of a scan. */
function renderTargetGrid(element, card) {
  const entries = listPlannedTargets().map((target) => {
    const isCurrent = card.target && isSameTarget(target, card.target);
    return { target, style: isCurrent ? "current" : isMeasured(target) ? "measured" : "planned" };
  });
  renderOnChange(element, entries, () =>
    entries.map(({ target, style }) => {
      const label = `${describeTarget(target)}, ${style}`;
      const properties = {
        className: `app-marker ${style}`,
        "aria-label": label,
        onclick: () => card.chooseTarget(target),
      };
      return createElement("button", properties, String(target.point ?? target.leaf));
    }),
  );
}

function createReadingList(card) {
  if (!walk.readings.length) return [];
  const readings = walk.readings.toReversed();
  return [
    createHeading("Latest readings"),
    createElement("ul", { className: "list" }, ...readings.map((reading) => createReadingItem(reading, card))),
  ];
}

function createReadingItem(reading, card) {
  const name = describeTarget(reading);
  const problem = reading.refusal ?? (reading.isWaiting ? "" : store.project.accuracy.unused[reading.id]);
  const description = createElement(
    "span",
    { className: "app-grow" },
    createElement("span", {}, `${name}: `, createElement("strong", {}, computeMean(reading.values).toFixed(1))),
    createElement(
      "span",
      { className: "hint" },
      problem || (reading.values.length > 1 ? reading.values.join(" · ") : ""),
    ),
  );
  let badge = "";
  if (reading.isWaiting) badge = createBadge("waiting", "caution");
  else if (problem) badge = createBadge(reading.refusal ? "refused" : "not used", "error");
  return createElement(
    "li",
    { className: "app-item" },
    createElement("div", { className: "app-split app-grow" }, description, badge),
    createButton("Correct", () => card.editReading(reading), "quiet", { "aria-label": `Correct ${name}` }),
    createButton("Delete", () => deleteReading(reading), "quiet", { "aria-label": `Delete ${name}` }),
  );
}

function deleteReading({ id, isWaiting, refusal, ...reading }) {
  queueOperation(reading.survey, id, null);
  const action = { label: "Undo", onClick: () => queueOperation(reading.survey, id, reading) };
  showNotice(`The reading of ${describeTarget(reading)} is deleted.`, { action, key: "reading" });
}
