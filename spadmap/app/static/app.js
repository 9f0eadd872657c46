// The entry point of the app, which adds its panels to the viewer.

import { addExportPanel } from "./export_panel.js";
import { storePageForReload } from "./offline.js";
import { startOutbox } from "./outbox.js";
import { addOutlinesPanel } from "./outlines_panel.js";
import { addProjectPanel } from "./project_panel.js";
import { addRatesPanel } from "./rates_panel.js";
import { addReadingsPanel } from "./readings_panel.js";
import { startStore } from "./store.js";

addProjectPanel();
addReadingsPanel();
addOutlinesPanel();
addRatesPanel();
addExportPanel();
startOutbox();
startStore();
storePageForReload();
