// The panel "Export": the project's files, and the deployment of its model.

import { addPanel, buildUrl, createElement, on, state } from "../viewer/api.js";
import { createDeploymentCard } from "./deployment_card.js";
import { createHeading, createHint, createRow, createStack, renderOnChange } from "./elements.js";
import { isUpdating, store } from "./store.js";

// In the order in which they are listed.
const KIND_LABELS = {
  prescription: ["Prescription", "Unzip it onto a USB stick, and check the rates on the terminal."],
  report: ["Report", "For the client. It prints on A4."],
  table: ["Table", "For a spreadsheet."],
  map: ["Map", "For a GIS."],
  geopackage: ["Outlines of all dates", "For a GIS."],
  plan: ["Sampling plan", "For another app, or on paper."],
  model: ["Model", "For a device, or another project."],
};

export function addExportPanel() {
  const files = createElement("div", { id: "downloads", className: "stack" });
  const deployment = createDeploymentCard();
  addPanel({ id: "export", title: "Export", order: 60 }).append(createStack(files, deployment));

  function render() {
    const downloads = store.project.downloads.filter(({ survey }) => !survey || survey === state.map?.id);
    renderOnChange(files, [downloads, isUpdating()], () => createFileList(downloads));
  }

  on("jobs", render);
  on("map", () => store.project && render());
}

export function createDownloadLink({ name }, label, className = "") {
  return createElement("a", { className, href: buildUrl("app/download", { name }), download: "" }, label);
}

function createFileList(downloads) {
  const downloadsByKind = Map.groupBy(downloads, ({ kind }) => kind);
  const kinds = Object.keys(KIND_LABELS).filter((kind) => downloadsByKind.has(kind));
  if (!kinds.length && !isUpdating())
    return [createHint("Add a survey first. Its map, tables and report then appear here.")];
  return [
    createHeading("Download"),
    isUpdating() &&
      createElement(
        "p",
        { className: "app-question" },
        "The project is updating. Files appear as they become current.",
      ),
    createElement("ul", { className: "list" }, ...kinds.map((kind) => createKindItem(kind, downloadsByKind.get(kind)))),
  ];
}

function describeFile({ name, kind, survey }) {
  return kind === "table" && !survey ? "All surveys" : name.split("/").at(-1);
}

function createKindItem(kind, downloads) {
  const [label, hint] = KIND_LABELS[kind];
  const links = downloads
    .toSorted((first, second) => !first.survey - !second.survey)
    .map((download) => createDownloadLink(download, describeFile(download), "app-file"));
  if (kind === "report") {
    const href = buildUrl("app/download", { name: downloads[0].name, inline: true });
    links.unshift(createElement("a", { className: "app-file", href, target: "_blank", rel: "noopener" }, "Open"));
  }
  const description = createElement(
    "div",
    {},
    createElement("strong", {}, label),
    " ",
    createElement("span", { className: "hint" }, hint),
  );
  return createElement("li", { className: "app-download" }, description, createRow(...links));
}
