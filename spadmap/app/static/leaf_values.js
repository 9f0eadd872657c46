// Checks a typed meter reading for typing errors. The limits are our own choice, and only prompt a question.

import { parseDecimal } from "./forms.js";

const MIN_USUAL_SPAD = 10; // nearly white
const MAX_USUAL_SPAD = 80; // dark citrus leaves reach it
const MAX_USUAL_LEAF_DIFFERENCE = 15; // from the mean of a plant's other leaves

export const computeMean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

/**
 * Return {value}, {value, question} for a value that needs confirming, or {error}.
 * `limits` is the {min, max} that the project accepts, or null if the readings are not SPAD.
 */
export function checkLeafValue(text, otherValues, limits) {
  const value = parseDecimal(text);
  if (Number.isNaN(value)) return { error: `“${text}” is not a number. Type one leaf at a time, such as 41.5.` };
  if (!limits) return { value };
  const isAccepted = (number) => number >= limits.min && number <= limits.max;
  if (!isAccepted(value)) {
    const suggestion = Number.isInteger(value) && isAccepted(value / 10) ? ` Did you mean ${value / 10}?` : "";
    return { error: `A meter reads from ${limits.min} to ${limits.max}.${suggestion}` };
  }
  if (/,\d\d/.test(text)) return { value, question: `Is this one leaf of ${value}? A meter shows one decimal.` };
  if (value < MIN_USUAL_SPAD || value > MAX_USUAL_SPAD) {
    return { value, question: `${value} is unusually ${value < MIN_USUAL_SPAD ? "low" : "high"}. Is it right?` };
  }
  if (otherValues.length && Math.abs(value - computeMean(otherValues)) > MAX_USUAL_LEAF_DIFFERENCE) {
    return { value, question: `${value} is far from this plant's other values. Is it right?` };
  }
  return { value };
}
