// The form of a prescription's options. No rate has a default, since only the user's agronomist can choose one.

import { createElement } from "../viewer/api.js";
import { createDisclosure } from "./elements.js";
import { createField, createForm, parseDecimal, readFields } from "./forms.js";

const CLASSES = "classes";
const FILE_FORMATS = ["shapefile", "isoxml"];
const createNumberField = (name, label, hint = "", placeholder = "") => ({
  name,
  label,
  hint,
  placeholder,
  type: "number",
});

const METHOD = {
  name: "rule",
  label: "Method",
  type: "choice",
  choices: [
    ["sufficiency", "Rule: sufficiency index"],
    ["holland-schepers", "Rule: Holland and Schepers"],
    [CLASSES, "Classes with my own rates"],
  ],
};
const TERMINAL = {
  name: "terminal",
  label: "Terminal",
  type: "choice",
  choices: [
    ["shapefile", "Any: shapefile"],
    ["isoxml", "Any: ISOXML"],
    ["ag-leader", "Ag Leader"],
    ["agco", "AGCO, Valtra"],
    ["case-ih", "Case IH"],
    ["john-deere", "John Deere"],
    ["new-holland", "New Holland"],
    ["raven-crx", "Raven CRX"],
    ["raven-viper", "Raven Viper"],
    ["trimble-fmx", "Trimble FmX, CFX"],
    ["trimble-gfx", "Trimble GFX, TMX"],
  ],
};
const UNIT = {
  name: "unit",
  label: "Unit",
  type: "choice",
  choices: [
    ["kg/ha", "kg/ha"],
    ["L/ha", "L/ha"],
  ],
};
const FULL_RATE = createNumberField("full_rate", "Full rate", "For the palest crop.");
const LEAST_RATE = createNumberField("least_rate", "Least rate", "For crop that has enough.", "0");
const RATES = { name: "rates", label: "Rates", hint: "Palest class first, with spaces: 120 80 40" };
const BREAKS = { name: "breaks", label: "Limits", hint: "Optional: the rising map values between the classes." };
const FALLBACK = createNumberField("fallback", "Fallback rate", "For unmapped ground.");
const CELL = createNumberField("cell", "Working width", "Of the spreader, in metres.");
const PRODUCT = { name: "product", label: "Product", placeholder: "Such as urea" };
const UNFERTILISED = createNumberField(
  "unfertilised",
  "Unfertilised index",
  "The sufficiency with no nitrogen.",
  "0.7",
);
const DEAD_BAND = createNumberField("dead_band", "Dead band", "Smaller differences in the map do not change the rate.");
const MAX_POLYGONS = createNumberField("max_polygons", "Polygon limit", "Some terminals take only 100.", "1000");

/** Return the numbers in `text`. Without spaces or semicolons, commas separate them; otherwise they may be decimal. */
function parseList(text) {
  const items = /[\s;]/.test(text) ? text.split(/,?[\s;]+/) : text.split(",");
  return items.filter(Boolean).map((item) => (Number.isNaN(parseDecimal(item)) ? item : parseDecimal(item)));
}

export class RateForm {
  #fields = new Map();

  /** `options` are the saved ones, or null. Without them, a ranking starts on classes, since a rule needs SPAD. */
  constructor(options, isRanking, onInput) {
    const values = {
      ...options,
      rule: options ? (options.rule ?? CLASSES) : isRanking ? CLASSES : "sufficiency",
      terminal: options?.terminal ?? options?.format,
      rates: options?.rates?.join(" "),
      breaks: options?.breaks?.join(" "),
    };
    const addField = (field) => this.#fields.set(field, createField(field, values[field.name])).get(field);
    const createPair = (...fields) => createElement("div", { className: "app-pair" }, ...fields.map(addField));
    this.element = createForm(
      onInput,
      addField(METHOD),
      createPair(FULL_RATE, LEAST_RATE),
      addField(RATES),
      createPair(FALLBACK, CELL),
      createPair(UNIT, TERMINAL),
      createDisclosure("More options", ...[PRODUCT, BREAKS, UNFERTILISED, DEAD_BAND, MAX_POLYGONS].map(addField)),
    );
    this.element.oninput = () => {
      this.#showFieldsOfMethod();
      onInput();
    };
    this.#showFieldsOfMethod();
  }

  /** Return the labels of the required fields that are empty. */
  listMissingLabels() {
    const values = readFields(this.element);
    const requiredFields = [values.rule === CLASSES ? RATES : FULL_RATE, FALLBACK, CELL];
    return requiredFields.filter(({ name }) => !(name in values)).map(({ label }) => label.toLowerCase());
  }

  /** Return the fields of `PrescriptionOptions`. */
  readOptions() {
    const { rule, terminal, rates, breaks, ...options } = readFields(this.element);
    options[FILE_FORMATS.includes(terminal) ? "format" : "terminal"] = terminal;
    if (rule !== CLASSES) options.rule = rule;
    if (rates) options.rates = parseList(rates);
    if (breaks) options.breaks = parseList(breaks);
    return options;
  }

  #showFieldsOfMethod() {
    const method = this.element.elements.rule.value;
    for (const field of [FULL_RATE, LEAST_RATE]) this.#fields.get(field).hidden = method === CLASSES;
    for (const field of [RATES, BREAKS]) this.#fields.get(field).hidden = method !== CLASSES;
    this.#fields.get(UNFERTILISED).hidden = method !== "holland-schepers";
  }
}
