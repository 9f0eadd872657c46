// A map's verdict in plain words.
import { createElement } from "./dom.js";

export const VERDICTS = {
  ok: { title: "Data OK", text: "The images passed every check. This is about the data, not the health of the crop." },
  caution: { title: "Use with care", text: "The map can be used, within the limits below." },
  unfit: { title: "Unfit for use", text: "Do not act on this map: its values and intervals do not hold." },
  empty: { title: "No plants", text: "No plant was found in this image." },
};

export const createVerdictBadge = (verdict) =>
  createElement("span", { className: `badge ${verdict}` }, VERDICTS[verdict].title);
