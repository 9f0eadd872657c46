// Decides what the user should do next, from the state of the project.

import { formatCount } from "../viewer/api.js";

/** Return {title, text, label, panel}, where `label` names a button that opens `panel`, or null while a job decides it. */
export function findNextStep(project, jobs) {
  const { accuracy } = project;
  const survey = project.surveys.at(-1);
  if (jobs.some((job) => job.kind === "add" && (job.state !== "done" || !survey))) return null;
  if (!survey) {
    return {
      title: "Add your first survey",
      text: "You get a map of where the crop is pale. A few meter readings then turn it into SPAD, and into fertiliser rates.",
    };
  }
  if (!survey.has_map && survey.state === "pending") return null;
  if (!survey.has_map) {
    return {
      title: "This survey has no map",
      text: "See the reason below. Remove the survey, and add it again with other options.",
    };
  }
  if (survey.verdict === "unfit" || survey.verdict === "empty") {
    return {
      title: "Check the map",
      text: "It is not fit to act on. The overview says why.",
      label: "Show the overview",
      panel: "overview",
    };
  }
  const readingsButton = { label: survey.kind === "leaves" ? "Enter readings" : "Walk the plan", panel: "readings" };
  if (!accuracy.is_adapted) {
    const missingCount = accuracy.min_reading_count - accuracy.reading_count;
    if (missingCount <= 0 && project.is_pending) return null;
    const noun = `${accuracy.reading_count ? "more " : ""}${survey.kind === "leaves" ? "leaf" : "plant"}`;
    const text =
      missingCount > 0
        ? `Measure ${formatCount(missingCount, noun)} with your meter, and the map turns into SPAD.`
        : "The readings gave no model. The list of readings says why.";
    return { title: "Take meter readings", text, ...readingsButton };
  }
  if (survey.is_ranking || !survey.reading_count) {
    const text = "The light differs between surveys. About five readings correct this one's level.";
    return { title: "Take a few readings for this survey", text, ...readingsButton };
  }
  if (survey.kind === "leaves") {
    return {
      title: "Each leaf has its value",
      text: "Download the table of leaves, or the report.",
      label: "Download",
      panel: "export",
    };
  }
  if (!project.prescription) {
    return {
      title: "Set the rates",
      text: "The map is calibrated. Turn it into a prescription for your spreader.",
      label: "Set rates",
      panel: "rates",
    };
  }
  return {
    title: "Download the results",
    text: "Take the prescription and the report. After your next flight, add its card here.",
    label: "Download",
    panel: "export",
  };
}
