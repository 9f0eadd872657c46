// Shows the model's error so far, and whether more readings still lower it.

import { createElement, formatCount, formatNumber } from "../viewer/api.js";
import { createHint, createNotes, createProgress } from "./elements.js";

const MAX_BAR_COUNT = 24;

/** Return the elements that describe the project's `accuracy`. `readingCount` may include readings not yet fitted. */
export function createAccuracyView(accuracy, readingCount) {
  const notes = accuracy.notes.length && createNotes(accuracy.notes);
  if (!accuracy.is_adapted) {
    const isAwaitingFit = readingCount >= accuracy.min_reading_count && readingCount > accuracy.reading_count;
    return [
      createElement("strong", {}, `${readingCount} of the ${accuracy.min_reading_count} readings that a model needs`),
      createProgress(readingCount / accuracy.min_reading_count),
      createHint(
        isAwaitingFit ? "The computer fits it as soon as it has them." : "The map then turns into SPAD by itself.",
      ),
      notes,
    ];
  }
  const figure = createElement("span", { className: "figure" }, `±${formatNumber(accuracy.rmse)} ${accuracy.unit}`);
  const advice = accuracy.has_plateaued
    ? "More readings have stopped lowering the error. You can stop."
    : "More readings may still lower the error.";
  return [
    createElement(
      "div",
      { className: "app-split" },
      figure,
      createHistoryChart(accuracy.history.slice(-MAX_BAR_COUNT)),
    ),
    createHint(
      `The typical error (RMSE) on readings that the fit did not see, from ${formatCount(accuracy.reading_count, "reading")}.`,
    ),
    createElement("p", { className: accuracy.has_plateaued ? "app-success" : "" }, advice),
    notes,
  ];
}

/** Return a bar for the error at each number of readings. */
function createHistoryChart(history) {
  if (history.length < 2) return "";
  const maxError = Math.max(...history.map(([, error]) => error));
  const bars = history.map(([count, error]) => {
    const bar = createElement("span", { title: `${count} readings: ±${formatNumber(error)}` });
    bar.style.height = `${(100 * error) / maxError}%`;
    return bar;
  });
  return createElement(
    "div",
    { className: "app-bars", role: "img", "aria-label": "The error by the number of readings" },
    ...bars,
  );
}
