// Explains how to connect a phone, and shows the QR code of each address.

import { createElement, request } from "../viewer/api.js";
import { createAlert, createButton, createDisclosure, createHint, createRow, createStack } from "./elements.js";
import { describeError } from "./store.js";

const STEPS = [
  "Scan the code with a phone that is on this computer's network.",
  "The browser warns about the certificate, which this computer made itself. Choose to continue.",
  "Keep the page open while you walk. Readings wait on the phone until it is in reach again.",
];

export function createPhoneCard() {
  const content = createStack();
  const card = createDisclosure("Connect a phone", content);
  card.id = "phone";

  async function loadAddresses(method) {
    try {
      const addresses = await request("app/phone", { method });
      content.replaceChildren(
        ...(addresses.length ? createInstructions(addresses) : createOffer(() => loadAddresses("POST"))),
      );
    } catch (error) {
      content.replaceChildren(createAlert(describeError(error)));
    }
    card.scrollIntoView({ block: "start" });
  }

  card.ontoggle = () => card.open && loadAddresses("GET");
  return card;
}

function createOffer(onAccept) {
  return [
    createElement(
      "p",
      {},
      "Put the phone and this computer on one Wi-Fi network. The phone's hotspot works, and needs no internet. Then allow it to connect, which lasts until the app is closed.",
    ),
    createRow(createButton("Let a phone connect", onAccept, "primary")),
  ];
}

function createInstructions(addresses) {
  return [
    ...addresses.flatMap(({ url, qr_code }) => [
      createElement("img", { className: "app-qr-code", src: qr_code, alt: "QR code of the address" }),
      createElement("code", { className: "app-code" }, url),
    ]),
    createElement("ol", { className: "app-notes" }, ...STEPS.map((step) => createElement("li", {}, step))),
    createHint("Anyone who has the address can change this project."),
  ];
}
