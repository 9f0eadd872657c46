// Starts the viewer. Each of these modules subscribes to the events of state.js, and draws its own part of the page.
import "./overview_panel.js";
import "./table_panel.js";
import "./maps_panel.js";
import "./dates.js";
import "./header.js";
import "./legend.js";
import "./readout.js";
import "./zone_layer.js";
import { startPolling } from "./session.js";

// This event follows the modules of an extension, which therefore miss none of the viewer's events.
addEventListener("DOMContentLoaded", startPolling);
