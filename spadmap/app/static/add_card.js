// The card through which files are chosen or dropped, and which shows their upload.

import { createElement, on, showPanel } from "../viewer/api.js";
import {
  createAlert,
  createButton,
  createCard,
  createDisclosure,
  createHint,
  createProgress,
  createRow,
  createStack,
  renderOnChange,
  setProgress,
} from "./elements.js";
import { createForm, createOptionFields, readFields } from "./forms.js";
import { describeError, reloadStore, store } from "./store.js";
import { listChosenFiles, listDroppedFiles, uploadSelection } from "./upload.js";

const formatMegabytes = (byteCount) => (byteCount / 1e6).toLocaleString("en", { maximumFractionDigits: 0 });

/** Return the card, and a list of the uploads that are in progress. A drop anywhere on the page counts. */
export function createAddCard() {
  const uploadList = createElement("div", { className: "stack app-jobs" });
  const optionsForm = createForm(() => {});
  const options = createDisclosure(
    "Options for the next files",
    createHint("The app asks if it needs one."),
    optionsForm,
  );
  on("project", () => {
    renderOnChange(optionsForm, store.project.add_fields, () => createOptionFields(store.project.add_fields));
  });

  function addSelection(selection) {
    if (!selection.length) return;
    showPanel("project");
    showUpload(uploadList, selection, readFields(optionsForm));
    optionsForm.reset();
    options.open = false;
  }

  acceptDrops(addSelection);
  const dropZone = createElement(
    "div",
    { className: "app-drop-zone stack" },
    createElement(
      "p",
      {},
      "A camera's card, a mosaic, or a scan with its references. Also readings, plots or a boundary.",
    ),
    createRow(
      ...createChooser("Choose a folder", "primary", { id: "choose-directory", webkitdirectory: true }, addSelection),
      ...createChooser("Choose files", "", { id: "choose-files", multiple: true }, addSelection),
    ),
    createElement("p", { className: "hint app-drop-hint" }, "Or drop them anywhere on this page."),
  );
  return { addCard: createStack(dropZone, options), uploadList };
}

function createChooser(label, style, properties, onSelection) {
  const input = createElement("input", { type: "file", hidden: true, ...properties });
  input.onchange = () => {
    onSelection(listChosenFiles(input));
    input.value = ""; // so that the same files can be chosen again
  };
  return [createButton(label, () => input.click(), style), input];
}

function acceptDrops(onSelection) {
  const setHighlight = (isOn) => document.body.classList.toggle("app-dragging", isOn);
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    setHighlight(true);
  });
  document.addEventListener("dragleave", (event) => setHighlight(Boolean(event.relatedTarget)));
  document.addEventListener("drop", async (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    setHighlight(false);
    onSelection(await listDroppedFiles(event.dataTransfer));
  });
}

async function showUpload(list, selection, answers) {
  const cancellation = new AbortController();
  const title = createElement("strong", {}, `Copying ${selection[0].path.split("/")[0]}`);
  const progress = createProgress(null);
  const status = createHint("Starting…");
  const cancelButton = createButton("Cancel", () => cancellation.abort(), "quiet");
  const card = list.appendChild(
    createCard(title, progress, createElement("div", { className: "app-split" }, status, cancelButton)),
  );
  card.scrollIntoView({ block: "nearest" });

  function showProgress(sentBytes, totalBytes) {
    setProgress(progress, totalBytes ? sentBytes / totalBytes : null);
    status.textContent = `${formatMegabytes(sentBytes)} of ${formatMegabytes(totalBytes)} MB`;
  }

  addEventListener("beforeunload", (event) => event.preventDefault(), { signal: cancellation.signal });
  try {
    await uploadSelection(selection, answers, showProgress, cancellation.signal);
    await reloadStore();
    card.remove();
  } catch (error) {
    title.textContent = "The files were not added";
    card.dataset.state = "failed";
    card.replaceChildren(
      title,
      createAlert(describeError(error)),
      createRow(createButton("Close", () => card.remove())),
    );
    if (cancellation.signal.aborted) card.remove();
  } finally {
    cancellation.abort();
  }
}
