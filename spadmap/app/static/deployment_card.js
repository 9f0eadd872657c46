// The form that deploys the project's model to a device.

import { createElement, on, request } from "../viewer/api.js";
import { createButton, createDisclosure, createHeading, createHint, createRow, createStack } from "./elements.js";
import { createField, createForm, createSubmitButton } from "./forms.js";
import { createJobList } from "./job_cards.js";
import { isActive, readStored, sendChange, store, writeStored } from "./store.js";

const NOT_FOUND = 404;
const FIELDS = [
  { name: "broker", label: "Broker", placeholder: "mqtt://192.168.1.10" },
  { name: "device", label: "Device name", hint: "As in the device's profile." },
];
const VERSION_FIELD = {
  name: "version",
  label: "MQTT version",
  type: "choice",
  choices: [
    ["5", "5"],
    ["3.1.1", "3.1.1"],
  ],
};

export function createDeploymentCard() {
  const content = createStack();
  const jobList = createJobList((job) => job.kind === "deploy", describeJob);
  const card = createElement(
    "section",
    { id: "deployment", className: "stack", hidden: true },
    createHeading("Send the model to a device"),
    content,
    jobList,
  );
  let isOpen = false;
  let isLoaded = false;

  async function loadKey() {
    if (isLoaded || !isOpen || card.hidden) return;
    isLoaded = true;
    try {
      showKeyState(await request("app/deployment/key"));
    } catch (error) {
      isLoaded = error.status === NOT_FOUND;
      content.replaceChildren(createHint(isLoaded ? "Do this on the computer that runs the app." : error.message));
    }
  }

  function showKeyState({ public_key: publicKey }, isNew = false) {
    content.replaceChildren(...(publicKey ? createDeployForm(publicKey, isNew) : createKeyOffer(showKeyState)));
  }

  on("project", () => {
    card.hidden = !store.project.accuracy.is_adapted;
    loadKey();
  });
  on("panel", (id) => {
    isOpen = id === "export";
    loadKey();
  });
  return card;
}

function describeJob(job) {
  if (isActive(job)) return `Sending the model to ${job.title}`;
  return job.state === "done" ? `In use on ${job.title}` : `Not deployed to ${job.title}`;
}

function createKeyOffer(onCreated) {
  async function createKey() {
    const response = await sendChange("app/deployment/key", { method: "POST" });
    if (response) onCreated(response, true);
  }
  return [
    createElement(
      "p",
      {},
      "A device takes only models that are signed by a key that it knows. This computer has no key yet.",
    ),
    createRow(createButton("Create a signing key", createKey)),
  ];
}

function createDeployForm(publicKey, isKeyNew) {
  const lastValues = readStored("deployment") ?? {};
  const keyHelp = createDisclosure(
    "Set up a device",
    createHint("Put these lines in the device's profile, once. The private key stays on this computer."),
    createElement("code", { className: "app-code" }, `[deploy]\nkeys = ["${publicKey}"]`),
    createField(VERSION_FIELD, lastValues.version),
  );
  keyHelp.open = isKeyNew;

  async function deployModel(values) {
    if (await sendChange("app/deployment", { method: "POST", json: values })) writeStored("deployment", values);
  }

  const fields = FIELDS.map((field) => createField(field, lastValues[field.name]));
  return [createForm(deployModel, ...fields, keyHelp, createRow(createSubmitButton("Deploy")))];
}
