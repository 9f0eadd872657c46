// Forms that are built from descriptions: {name, label, hint, type, choices, placeholder}, as in spadmap/app/forms.py.

import { createElement } from "../viewer/api.js";

const DECIMAL_PATTERN = /^[-+]?(\d+[.,]?\d*|[.,]\d+)$/;

/** Return the number in `text`, which may have a decimal comma, or NaN. */
export function parseDecimal(text) {
  const trimmed = text.normalize("NFKC").trim();
  return DECIMAL_PATTERN.test(trimmed) ? Number(trimmed.replace(",", ".")) : NaN;
}

function createInput({ name, type, choices, placeholder = "" }) {
  if (type === "choice") {
    const allChoices = choices.some(([value]) => value === "") ? choices : [["", placeholder], ...choices];
    const options = allChoices
      .filter(([value, label]) => value || label)
      .map(([value, label]) => createElement("option", { value }, label));
    return createElement("select", { name }, ...options);
  }
  if (type === "checkbox" || type === "date") return createElement("input", { name, type });
  const inputMode = type === "number" ? "decimal" : "text";
  return createElement("input", {
    name,
    type: "text",
    inputMode,
    placeholder,
    autocomplete: "off",
    autocapitalize: "off",
  });
}

/** Return a <label> with the input that `field` describes. A choice has an empty option if it has a placeholder. */
export function createField(field, value) {
  const input = createInput(field);
  if (field.type === "checkbox") {
    input.checked = Boolean(value);
    return createElement("label", { className: "check" }, input, field.label);
  }
  if (value !== undefined && value !== null) input.value = value;
  input.setAttribute("aria-label", field.label);
  const hint = field.hint ? [createElement("span", { className: "hint" }, field.hint)] : [];
  return createElement("label", { className: "field" }, field.label, input, ...hint);
}

/** Return the fields of an upload's options. Each may be left empty. */
export function createOptionFields(fields, values = {}) {
  return fields.map((field) =>
    createField({ ...field, placeholder: field.type === "choice" ? "Not set" : "" }, values[field.name]),
  );
}

/** Return the non-empty, unhidden inputs in `container` by name. A number has a decimal point, and stays text for the server. */
export function readFields(container) {
  const values = {};
  for (const input of container.querySelectorAll("[name]")) {
    const value = input.type === "checkbox" ? input.checked : input.value.trim();
    if (!value || container.contains(input.closest("[hidden]"))) continue;
    const isNumber = typeof value === "string" && !Number.isNaN(parseDecimal(value));
    const isNumeric = input.inputMode === "decimal" || input.name === "panel_reflectance";
    values[input.name] = isNumber && isNumeric ? String(parseDecimal(value)) : value;
  }
  return values;
}

/** Return a <form> that calls `onSubmit` with its values, and never navigates. */
export function createForm(onSubmit, ...children) {
  const form = createElement("form", { className: "stack", noValidate: true }, ...children);
  form.onsubmit = (event) => {
    event.preventDefault();
    onSubmit(readFields(form));
  };
  return form;
}

export const createSubmitButton = (label, style = "primary") =>
  createElement("button", { type: "submit", className: `button ${style}` }, label);
