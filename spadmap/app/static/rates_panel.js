// The panel "Rates": the options of the latest survey's prescription, its preview on the map, and its download.

import { L, addPanel, createElement, map, on, request, selectZone, showMap, state } from "../viewer/api.js";
import { createAlert, createButton, createHint, createStack, renderOnChange } from "./elements.js";
import { createDownloadLink } from "./export_panel.js";
import { RateForm } from "./rate_form.js";
import { createRateDetails, createRateKeys, createRateLayer, createRateTotal } from "./rate_view.js";
import { describeError, isUpdating, sendChange, serialise, store } from "./store.js";

const TYPING_PAUSE_MS = 350;
const PREVIEW_TIMEOUT_MS = 120000;
const PANE_Z_INDEX = 450; // above the viewer's outlines, and below markers

const findSurvey = () => store.project?.surveys.findLast((survey) => survey.kind === "field" && survey.has_map);

export function addRatesPanel() {
  const panel = new RatesPanel();
  const handlers = { onShow: () => panel.setVisible(true), onHide: () => panel.setVisible(false) };
  addPanel({ id: "rates", title: "Rates", order: 50, ...handlers }).append(panel.element);
  on("jobs", () => panel.render());
  on("project", () => panel.clearError());
  on("map", () => panel.render());
}

class RatesPanel {
  #form = null;
  #formSlot = createStack();
  #summary = createElement("div", { id: "rate-summary", className: "app-summary" });
  #details = createStack();
  #legend = createElement("div", { id: "rate-legend" });
  #renderer = L.canvas({ pane: "rates" });
  #layer = L.layerGroup();
  #isVisible = false;
  #typingTimer = 0;
  #result = null; // {key, preview} or {key, error}, where `key` identifies the options and the map
  #removeButton = createButton(
    "Remove the stored rates",
    () => sendChange("app/prescription", { method: "DELETE" }),
    "quiet",
  );
  element = createStack(this.#summary, this.#formSlot, this.#details, this.#removeButton);

  constructor() {
    Object.assign(map.createPane("rates").style, { zIndex: PANE_Z_INDEX, pointerEvents: "none" });
    document.getElementById("legend").append(this.#legend);
  }

  setVisible(isVisible) {
    this.#isVisible = isVisible;
    const survey = findSurvey();
    if (isVisible) selectZone(null);
    if (isVisible && survey && survey.id !== state.map?.id) showMap(survey.id);
    this.render();
  }

  render() {
    if (!store.project) return;
    const survey = findSurvey();
    if (survey && this.#isVisible && !this.#form) {
      this.#form = new RateForm(store.project.prescription, survey.is_ranking, () => this.#handleInput());
      this.#formSlot.append(this.#form.element);
    }
    this.#formSlot.hidden = !survey;
    this.#removeButton.hidden = !store.project.prescription;
    const key = this.#isVisible && survey ? this.#buildKey() : null;
    const isCurrent = key !== null && this.#result?.key === key;
    if (key !== null && !isCurrent && !this.#typingTimer) this.#loadPreview();
    const preview = key !== null && this.#result?.preview;
    this.element.classList.toggle("app-stale", !isCurrent);
    const { prescription, downloads } = store.project;
    const download = !isUpdating() && downloads.find(({ kind }) => kind === "prescription");
    const summaryState = [
      survey?.id,
      this.#form?.listMissingLabels(),
      key,
      this.#result?.key,
      prescription,
      download,
      isUpdating(),
    ];
    renderOnChange(this.#summary, summaryState, () => this.#createSummary(survey, isCurrent, download));
    renderOnChange(this.#details, preview && this.#result.key, () => {
      this.#layer.clearLayers();
      if (preview) this.#layer.addLayer(createRateLayer(preview, this.#renderer));
      this.#legend.replaceChildren(...(preview ? createRateKeys(preview) : []));
      return preview ? createRateDetails(preview) : [];
    });
    const isOnMap = Boolean(preview) && state.map?.id === survey.id;
    if (isOnMap) this.#layer.addTo(map);
    else this.#layer.remove();
    document.body.classList.toggle("app-showing-rates", isOnMap);
  }

  /** Let the next `render` ask again after an error, since its cause may have passed. */
  clearError() {
    if (this.#result?.error) this.#result = null;
  }

  /** Return a text that changes with all that the preview depends on, or null while a required field is empty. */
  #buildKey() {
    if (this.#form.listMissingLabels().length) return null;
    return JSON.stringify([
      this.#form.readOptions(),
      findSurvey().id,
      findSurvey().map_id,
      store.project.boundary,
      store.project.reference,
      store.project.reference && store.project.plots_digest,
    ]);
  }

  #handleInput() {
    clearTimeout(this.#typingTimer);
    this.#typingTimer = setTimeout(() => {
      this.#typingTimer = 0;
      this.render();
    }, TYPING_PAUSE_MS);
    this.clearError();
    this.render();
  }

  #loadPreview = serialise(async () => {
    const key = this.#buildKey();
    if (key === null || key === this.#result?.key) return;
    try {
      const options = { method: "POST", json: this.#form.readOptions(), timeout: PREVIEW_TIMEOUT_MS };
      this.#result = { key, preview: await request("app/prescription/preview", options) };
    } catch (error) {
      this.#result = { key, error: describeError(error) };
    }
    this.render();
  });

  #createSummary(survey, isCurrent, download) {
    if (!survey) return [createHint("A prescription needs a map of a field. Add a flight or a mosaic first.")];
    const missingLabels = this.#form?.listMissingLabels() ?? [];
    if (missingLabels.length) {
      const list = new Intl.ListFormat("en-GB").format(missingLabels);
      return [createHint(`Give the ${list} to see the prescription. Rates are of product, not of nutrient.`)];
    }
    if (isCurrent && this.#result.error) return [createAlert(this.#result.error)];
    if (!this.#result?.preview) return [createHint("Computing the rates…")];
    return [createRateTotal(this.#result.preview), this.#createAction(isCurrent, download)];
  }

  /** The download is offered only while the saved options are those of the preview. */
  #createAction(isCurrent, download) {
    const isSaved =
      isCurrent && JSON.stringify(this.#result.preview.options) === JSON.stringify(store.project.prescription);
    if (isSaved && download) return createDownloadLink(download, "Download", "button primary");
    if (isSaved && isUpdating()) return createButton("Writing…", null, "", { disabled: true });
    const save = () => sendChange("app/prescription", { method: "PUT", json: this.#form.readOptions() });
    return createButton("Use these rates", save, "primary", { disabled: !isCurrent });
  }
}
