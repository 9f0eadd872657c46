// The card of the plant to measure: the way to it, and the form for its readings.

import { capitalise, createElement, describeBearing, map, showNotice, state, watchPosition } from "../viewer/api.js";
import { createButton, createCard, createHint, renderOnChange } from "./elements.js";
import { createId, queueOperation } from "./outbox.js";
import { ReadingForm } from "./reading_form.js";
import { readStored, writeStored } from "./store.js";
import {
  countUnplannedPlants,
  describeTarget,
  findPoint,
  isLeafScan,
  isMeasured,
  isSameTarget,
  listPlannedTargets,
  locateTarget,
  walk,
} from "./walk.js";
import { convertPosition } from "./walk_layer.js";

const ARRIVAL_METRES = 2; // the least distance at which a direction means anything
const MAX_NEAR_METRES = 10; // with a worse GPS fix, a greater distance is still shown
const MAX_ROUTE_METRES = 500; // a user who is further away is not in the field yet
const MIN_VIEW_METRES = 20; // several trees, by which to recognise the target
const REVEAL_PADDING = [64, 56]; // pixels, which clear the map's buttons
const LOCATION_KEYS = ["plot", "leaf", "longitude", "latitude", "radius"];
const STATUS_KEYS = ["id", "isWaiting", "refusal"];

const getPlantNoun = () => (isLeafScan() ? "leaf" : "plant");

export class TargetCard {
  /** The plant that the form is for, or null if the plan is finished. */
  target = null;
  #surveyId = null;
  #isChosen = false; // by the user, so that it stays the target even if it has a reading
  #editedReading = null;
  #skippedTargets = [];
  #heading = createElement("div", { className: "app-split" });
  #direction = createElement("div", { id: "direction", className: "app-direction" });
  #rowDirections = createElement("p", { id: "row-directions" });
  #form = new ReadingForm(
    () => this.#storeDraft(),
    () => this.#saveReading(),
  );
  #onTargetChange;

  constructor(onTargetChange) {
    this.#onTargetChange = onTargetChange;
    this.element = createCard(this.#heading, this.#rowDirections, this.#direction, this.#form.element);
    this.element.id = "target";
  }

  /** Follow the survey, its plan and its readings. A target for which values have been typed never changes. */
  update() {
    if (this.#surveyId !== walk.survey.id) this.#restoreDraft();
    const isOpen = (target) =>
      !isMeasured(target) && listPlannedTargets().some((planned) => isSameTarget(planned, target));
    const isObsolete = !this.target || (!this.#isChosen && !isOpen(this.target));
    if (isObsolete && this.#form.isEmpty) this.target = this.#findNextTarget();
    this.#renderHeading();
    this.#renderRowDirections();
    this.renderDirection();
    this.#form.element.hidden = !this.target;
  }

  /** Make `target` the plant to measure. Typed values move to it only on request, as the tap may be accidental. */
  chooseTarget(target) {
    const location = Object.fromEntries(LOCATION_KEYS.map((key) => [key, target[key]]));
    const plannedTarget = listPlannedTargets().find((planned) => isSameTarget(planned, target));
    const moveTarget = () => this.#setTarget(plannedTarget ?? location, true);
    if (this.#form.isEmpty) {
      this.#editedReading = null;
      moveTarget();
    } else if (!isSameTarget(target, this.target)) {
      const action = { label: "Move them here", onClick: moveTarget };
      showNotice(`The typed values are for ${describeTarget(this.target)}.`, { action, key: "target" });
    }
  }

  editReading(reading) {
    if (!this.#form.isEmpty && !confirm(`Discard the values typed for ${describeTarget(this.target)}?`)) return;
    this.#editedReading = reading;
    this.#form.setValues(reading.values);
    this.#setTarget(reading, true);
    this.element.scrollIntoView({ block: "nearest" });
  }

  /** Bring the target into view. If the user is near, zoom to the way there. */
  revealTarget() {
    const position = this.target && locateTarget(this.target);
    if (!position) return;
    const user = !isLeafScan() && state.userPosition;
    if (user && describeBearing(user, position).metres < MAX_ROUTE_METRES) {
      const viewBounds = convertPosition(position).toBounds(MIN_VIEW_METRES).extend(convertPosition(user));
      map.fitBounds(viewBounds, { padding: REVEAL_PADDING, animate: false });
    } else {
      map.panInside(convertPosition(position), { padding: REVEAL_PADDING, animate: false });
    }
  }

  renderDirection() {
    const position = this.target && !isLeafScan() && locateTarget(this.target);
    const bearing = position && state.userPosition && describeBearing(state.userPosition, position);
    // The phone's error and the map's are independent.
    const accuracy = Math.ceil(Math.hypot(state.userPosition?.accuracy, walk.survey.position_error));
    const hasRows = !this.#rowDirections.hidden;
    renderOnChange(this.#direction, [Boolean(position), bearing, accuracy, hasRows], () => {
      if (!position) return [];
      if (!bearing) return [createButton("Guide me there", () => watchPosition())];
      return createDirection(bearing, accuracy, hasRows);
    });
  }

  #setTarget(target, isChosen) {
    this.target = target;
    this.#isChosen = isChosen;
    this.update();
    this.#storeDraft();
    this.#onTargetChange();
    this.revealTarget();
  }

  /** Return the first open target after the current one in walking order, and the skipped ones last. */
  #findNextTarget() {
    const targets = listPlannedTargets();
    const start = targets.findIndex((target) => this.target && isSameTarget(target, this.target)) + 1;
    const openTargets = [...targets.slice(start), ...targets.slice(0, start)].filter((target) => !isMeasured(target));
    const isSkipped = (target) => this.#skippedTargets.some((skipped) => isSameTarget(skipped, target));
    return openTargets.find((target) => !isSkipped(target)) ?? openTargets[0] ?? null;
  }

  #advance() {
    this.#editedReading = null;
    this.#form.setValues([]);
    this.#setTarget(this.#findNextTarget(), false);
  }

  #skipTarget() {
    if (!this.#editedReading && !this.#form.isEmpty && !confirm("Discard the typed values?")) return;
    if (!this.#editedReading && (this.target.point || this.target.leaf)) this.#skippedTargets.push(this.target);
    this.#advance();
  }

  #saveReading() {
    const fields = Object.entries(this.target).filter(([key]) => !STATUS_KEYS.includes(key));
    const reading = { ...Object.fromEntries(fields), survey: walk.survey.id, values: this.#form.values };
    try {
      queueOperation(walk.survey.id, this.#editedReading?.id ?? createId(), reading);
    } catch (error) {
      this.#form.showError(`This browser could not store the reading, so write it down. (${error.message})`);
      return;
    }
    this.#advance();
  }

  #storeDraft() {
    const draft = {
      target: this.target,
      values: this.#form.values,
      edited: this.#editedReading,
      skipped: this.#skippedTargets,
    };
    writeStored(`draft:${this.#surveyId}`, draft);
  }

  #restoreDraft() {
    this.#surveyId = walk.survey.id;
    const draft = readStored(`draft:${this.#surveyId}`) ?? { target: null, values: [], edited: null, skipped: [] };
    this.target = draft.target;
    this.#editedReading = draft.edited;
    this.#skippedTargets = draft.skipped;
    this.#isChosen = Boolean(draft.edited);
    this.#form.setValues(draft.values);
  }

  #renderRowDirections() {
    const directions = (this.target && findPoint(this.target)?.directions) ?? "";
    this.#rowDirections.hidden = !directions;
    this.#rowDirections.textContent = capitalise(directions);
  }

  #renderHeading() {
    const title = this.target ? describeTarget(this.target) : `Tap a ${getPlantNoun()} to measure it`;
    const hint = this.#describeState();
    const skipLabel =
      this.target && (this.#editedReading || !(this.target.point || this.target.leaf) ? "Cancel" : "Skip");
    renderOnChange(this.#heading, [title, hint, skipLabel], () => [
      createElement("div", { className: "app-grow" }, createElement("h2", {}, title), createHint(hint)),
      skipLabel && createButton(skipLabel, () => this.#skipTarget(), "quiet"),
    ]);
  }

  #describeState() {
    const targets = listPlannedTargets();
    if (this.#editedReading) return "Correcting its reading. Tap a value to remove it.";
    if (!this.target) return targets.length ? "All that were planned are measured." : "This survey has no plan yet.";
    if (isMeasured(this.target)) return "It has a reading already. This adds another.";
    const otherCount = countUnplannedPlants();
    const others = otherCount ? `, and ${otherCount} outside the plan` : "";
    return `${targets.filter(isMeasured).length} of ${targets.length} measured${others} · or tap any ${getPlantNoun()}`;
  }
}

/** `accuracy` is the error in metres of the phone and the map together, within which the arrow means nothing. */
function createDirection(bearing, accuracy, hasRows) {
  const isPrecise = accuracy <= ARRIVAL_METRES;
  const hasArrived = bearing.metres <= Math.max(ARRIVAL_METRES, Math.min(accuracy, MAX_NEAR_METRES));
  const arrow = createElement("span", { className: `app-arrow ${hasArrived ? "arrived" : ""}`, "aria-hidden": "true" });
  arrow.style.rotate = `${bearing.degrees}deg`;
  const advice = isPrecise ? "" : hasRows ? ", so count the rows" : ", so check the plant against the picture";
  const arrival = isPrecise ? "You are there" : "You are near";
  return [
    arrow,
    createElement(
      "div",
      { className: "app-grow" },
      createElement("strong", {}, hasArrived ? arrival : bearing.text),
      createHint(`GPS and map may be ${accuracy} m off${advice}`),
    ),
  ];
}
