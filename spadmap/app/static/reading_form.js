// The form in which the meter's values for one plant are typed, one leaf after another.

import { createElement } from "../viewer/api.js";
import { createAlert, createButton, createRow } from "./elements.js";
import { createForm, createSubmitButton } from "./forms.js";
import { checkLeafValue, computeMean } from "./leaf_values.js";
import { walk } from "./walk.js";

const hasMouse = () => matchMedia("(pointer: fine)").matches;

export class ReadingForm {
  values = [];
  #input = createElement("input", {
    id: "leaf-value",
    type: "text",
    inputMode: "decimal",
    autocomplete: "off",
    "aria-label": "Meter reading",
    placeholder: "Meter reading",
  });
  #chips = createElement("div", { id: "leaf-values", className: "row" });
  #problem = createElement("div", { className: "stack" });
  #onChange;
  #onSave;

  /** `onChange` is called after each change of `values`, and `onSave` when the user saves at least one value. */
  constructor(onChange, onSave) {
    this.#onChange = onChange;
    this.#onSave = onSave;
    const addButton = createSubmitButton("Add", "");
    addButton.setAttribute("aria-label", "Add this value");
    const saveButton = createButton("Save", () => this.#save(), "primary");
    const entryRow = createElement("div", { className: "app-entry" }, this.#input, addButton, saveButton);
    for (const button of [addButton, saveButton]) {
      button.onmousedown = (event) => event.preventDefault(); // the input keeps the focus, so a phone keeps its keypad
    }
    this.#input.oninput = () => this.#problem.replaceChildren();
    this.element = createForm(() => this.#submit(), entryRow, this.#problem, this.#chips);
  }

  get isEmpty() {
    return !this.values.length && !this.#input.value.trim();
  }

  /** Show `values`, and clear the input. */
  setValues(values) {
    this.values = values;
    this.#input.value = "";
    this.#problem.replaceChildren();
    this.#renderChips();
  }

  showError(text) {
    this.#problem.replaceChildren(createAlert(text));
  }

  /** Enter adds the typed value, and a second Enter saves, so that a keyboard alone is enough. */
  #submit() {
    if (this.#input.value.trim()) this.#addTypedValue(() => this.#input.focus());
    else if (document.activeElement === this.#input && this.values.length && hasMouse()) this.#save();
  }

  #save() {
    if (!hasMouse()) this.#input.blur(); // the keypad would hide the way to the next plant
    if (this.#input.value.trim()) this.#addTypedValue(this.#onSave);
    else if (this.values.length) this.#onSave();
    else this.showError("Type the meter's reading first.");
  }

  #addTypedValue(onAdded) {
    const { value, error, question } = checkLeafValue(this.#input.value.trim(), this.values, walk.limits);
    const acceptValue = () => {
      this.setValues([...this.values, value]);
      this.#onChange();
      onAdded();
    };
    if (error) this.showError(error);
    else if (question) this.#askQuestion(question, acceptValue);
    else acceptValue();
  }

  #askQuestion(question, onConfirm) {
    const retype = () => {
      this.setValues(this.values);
      this.#input.focus();
    };
    const text = createElement("p", { className: "app-question", role: "alert" }, question);
    this.#problem.replaceChildren(
      text,
      createRow(createButton("Yes, keep it", onConfirm), createButton("Type it again", retype)),
    );
  }

  #renderChips() {
    const chips = this.values.map((value, index) => {
      const removeValue = () => {
        this.values = this.values.toSpliced(index, 1);
        this.#renderChips();
        this.#onChange();
      };
      return createButton(String(value), removeValue, "app-chip", { "aria-label": `Remove ${value}` });
    });
    const mean = this.values.length > 1 ? `mean ${computeMean(this.values).toFixed(1)}` : "";
    const hint = this.values.length ? mean : "Add several values if you have them, then save.";
    this.#chips.replaceChildren(...chips, createElement("span", { className: "hint" }, hint));
  }
}
