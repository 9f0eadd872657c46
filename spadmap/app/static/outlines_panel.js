// The panel "Outlines": the field's boundary, and corrections to the outlines that were found.

import {
  L,
  addPanel,
  createElement,
  formatCount,
  map,
  on,
  selectZone,
  showNotice,
  state,
  toLatLng,
} from "../viewer/api.js";
import {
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
import { DRAWING_COLOUR, MIN_CORNER_COUNT, PolygonEditor } from "./polygon_editor.js";
import { isUpdating, sendChange, store } from "./store.js";
import { MARKER_SIZE } from "./walk_layer.js";

const KIND_FIELD = {
  name: "kind",
  label: "Outline each",
  type: "choice",
  choices: [
    ["auto", "Tree or row, as the crop suggests"],
    ["trees", "Tree"],
    ["rows", "Segment of a row"],
    ["cells", "Square of a grid"],
    ["blocks", "Block"],
    ["file", "Plot of the file that I added"],
  ],
};
const SEGMENT_FIELD = {
  name: "segment",
  label: "Segment length",
  type: "number",
  placeholder: "5",
  hint: "In metres, for rows.",
};
const BOUNDARY_STYLE = { color: DRAWING_COLOUR, weight: 2, dashArray: "8 6", fill: false, interactive: false };
const ADDED_STYLE = { color: DRAWING_COLOUR, weight: 2, interactive: false };

const listBoundaryAreas = () => store.project.boundary?.features ?? [];

export function addOutlinesPanel() {
  const panel = new OutlinesPanel();
  addPanel({ id: "outlines", title: "Outlines", order: 40, onHide: () => panel.stopDrawing() }).append(panel.element);
  on("project", () => panel.render());
  on("jobs", () => isUpdating() || panel.clearPendingEdits());
  for (const name of ["map", "zones", "select"]) on(name, () => store.project && panel.render());
}

class OutlinesPanel {
  #controls = createStack();
  #settingsForm = createForm(({ kind, segment = null }) =>
    sendChange("app/settings", { method: "PATCH", json: { plots: { kind, segment } } }),
  );
  #settings = createDisclosure("How outlines are found", this.#settingsForm);
  #boundaryLayer = L.geoJSON(null, { style: BOUNDARY_STYLE, coordsToLatLng: toLatLng }).addTo(map);
  #pendingLayer = L.layerGroup().addTo(map); // marks the edits that the map does not show until it is updated
  #dismissNotice = null;
  #drawing = null; // {editor, subject, save}
  #undoActions = []; // of this page's edits; the server also knows the outline edits of earlier sessions
  element = createStack(this.#controls, this.#settings);

  render() {
    const isEditable = Boolean(state.map?.is_georeferenced);
    const { boundary, plots } = store.project;
    this.#boundaryLayer.clearLayers();
    if (boundary && isEditable) this.#boundaryLayer.addData(boundary);
    this.#settings.hidden = !isEditable || Boolean(this.#drawing);
    renderOnChange(this.#settingsForm, plots, () => [
      createField(KIND_FIELD, plots.kind),
      createField(SEGMENT_FIELD, plots.segment),
      createRow(createSubmitButton("Find them again", "")),
    ]);
    const key = [
      isEditable,
      state.map?.id,
      this.#drawing?.editor.cornerCount,
      boundary,
      store.project.reference,
      state.selectedZone?.id,
      state.zones.length,
    ];
    renderOnChange(this.#controls, key, () => {
      if (!state.map)
        return [createHint("Add a survey first. You can then draw the field's boundary, and correct the outlines.")];
      if (!isEditable)
        return [
          createHint(
            "Outlines can be edited only on a map that has a position. A scan's leaves are found automatically.",
          ),
        ];
      return this.#drawing ? this.#createDrawingControls() : this.#createControls();
    });
  }

  clearPendingEdits() {
    this.#pendingLayer.clearLayers();
  }

  stopDrawing() {
    this.#drawing?.editor.close();
    this.#drawing = null;
    if (store.project) this.render();
  }

  #createControls() {
    const areaCount = listBoundaryAreas().length;
    const zone = state.selectedZone;
    const drawBoundary = () =>
      this.#startDrawing("the field", (geometry) => this.#setBoundary([...listBoundaryAreas(), geometry]));
    return [
      createHeading("Outlines"),
      createHint(`The map has ${formatCount(state.zones.length, "outline")}. Tap one, and delete it if it is wrong.`),
      createRow(
        createButton("Add an outline", () =>
          this.#startDrawing("the plant or plot", (geometry) => this.#addOutline(geometry)),
        ),
        createButton("Delete", () => this.#deleteOutline(zone), "danger", {
          disabled: !zone,
        }),
        createButton("Undo", () => this.#undoEdit()),
      ),
      createHeading("Boundary"),
      createHint(
        areaCount
          ? `It has ${formatCount(areaCount, "area")}. Ground outside gets no plan and no product.`
          : "Draw one to leave out headlands, roads and the neighbour's crop.",
      ),
      createRow(
        createButton(areaCount ? "Add an area" : "Draw the boundary", drawBoundary),
        areaCount ? createButton("Remove the boundary", () => this.#setBoundary([]), "danger") : "",
      ),
      ...createReferenceControls(zone),
    ];
  }

  #createDrawingControls() {
    const { editor, subject } = this.#drawing;
    return [
      createCard(
        createElement("strong", {}, `Tap each corner of ${subject}`),
        createHint(`${formatCount(editor.cornerCount, "corner")} so far. Drag a corner to move it.`),
        createRow(
          createButton("Finish", () => this.#finishDrawing(), "primary", {
            disabled: editor.cornerCount < MIN_CORNER_COUNT,
          }),
          createButton("Back", () => editor.removeLastCorner(), "", { disabled: !editor.cornerCount }),
          createButton("Cancel", () => this.stopDrawing(), "quiet"),
        ),
      ),
    ];
  }

  #startDrawing(subject, save) {
    selectZone(null);
    this.#dismissNotice?.(); // it would cover part of the map
    this.#drawing = { editor: new PolygonEditor(() => this.render()), subject, save };
    this.render();
  }

  /** The drawing stays if it is refused, so that the user can correct it. */
  async #finishDrawing() {
    const drawing = this.#drawing;
    if (drawing.isSaving) return;
    drawing.isSaving = true;
    if (await drawing.save(drawing.editor.toGeometry())) this.stopDrawing();
    drawing.isSaving = false;
  }

  async #setBoundary(areas) {
    const sendBoundary = (json) => sendChange("app/boundary", { method: "PUT", json });
    const previousAreas = listBoundaryAreas();
    const response = await sendBoundary(areas);
    const message = areas.length ? "The boundary is saved." : "The boundary is removed.";
    if (response) this.#recordEdit(message, () => sendBoundary(previousAreas));
    return response;
  }

  async #addOutline(geometry) {
    const response = await sendChange("app/outlines", { method: "POST", json: geometry });
    if (!response) return null;
    L.polygon(geometry.coordinates[0].map(toLatLng), ADDED_STYLE).addTo(this.#pendingLayer);
    this.#recordEdit(`The outline ${response.id} is added.`, undoOutlineEdit);
    return response;
  }

  async #deleteOutline({ id, centre }) {
    selectZone(null);
    const response = await sendChange("app/outlines", { method: "DELETE", query: { outline: id } });
    if (!response) return;
    const icon = L.divIcon({ className: "app-marker deleted", html: "×", iconSize: [MARKER_SIZE, MARKER_SIZE] });
    if (centre) L.marker(centre, { icon, interactive: false, keyboard: false }).addTo(this.#pendingLayer);
    this.#recordEdit(`The outline ${id} is deleted.`, undoOutlineEdit);
  }

  #recordEdit(message, undo) {
    this.#undoActions.push(undo);
    this.#dismissNotice = showNotice(message, {
      level: "ok",
      key: "edit",
      action: { label: "Undo", onClick: () => this.#undoEdit() },
    });
  }

  async #undoEdit() {
    const undo = this.#undoActions.pop() ?? undoOutlineEdit;
    const response = await undo();
    if (!response) {
      this.#undoActions.push(undo);
      return;
    }
    this.clearPendingEdits();
    const message = response.was_undone === false ? "There is no edit to undo." : "The edit is undone.";
    if (!this.#drawing) this.#dismissNotice = showNotice(message, { key: "edit" });
  }
}

function undoOutlineEdit() {
  return sendChange("app/outlines/undo", { method: "POST" });
}

function createReferenceControls(selectedZone) {
  const { reference } = store.project;
  const setReference = (outline) => sendChange("app/outlines/reference", { method: "PUT", query: { outline } });
  const hint = reference
    ? `The rules compare the crop with ${reference}.`
    : "If you have a well-fertilised plot, select it. Otherwise the rules compare each block with its best tenth.";
  return [
    createHeading("Reference"),
    createHint(hint),
    createRow(
      createButton("Use the selected outline", () => setReference(selectedZone.id), "", { disabled: !selectedZone }),
      reference ? createButton("Clear", () => setReference(null), "quiet") : "",
    ),
  ];
}
