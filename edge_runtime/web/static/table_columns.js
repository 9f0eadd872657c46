// The columns of the table of zones: their headings, text and sort keys.
import {
  capitalise,
  formatEstimate,
  formatPercentage,
  formatUnit,
  formatZoneChange,
  formatZoneValue,
} from "./format.js";
import { getChangeRank, getZoneRank } from "./zones.js";

const MIN_ID_WIDTH = 4.5; // rem, like all widths here
const MAX_ID_WIDTH = 11;
const CHARACTER_WIDTH = 0.65;
const CELL_PADDING = 1.6;

const collator = new Intl.Collator("en", { numeric: true });

/**
 * Return the columns that `zones` have values for. `worstDirection` is 1 if low values are the worst, and -1 if high
 * ones are. `isAlarming(zone)` says whether a cell is highlighted.
 */
export function listColumns({ zones, zoneNoun: noun, changeUnit, map: { summary } }) {
  const longestId = zones.reduce((length, { id }) => Math.max(length, id.length), noun.length);
  const idWidth = Math.min(Math.max(CELL_PADDING + CHARACTER_WIDTH * longestId, MIN_ID_WIDTH), MAX_ID_WIDTH);
  const threshold = zones.find((zone) => zone.threshold != null)?.threshold;
  const formatFraction = (name) => (zone) => formatPercentage(zone[name]);
  // The mean of an "under X" zone is only a rank, so a ratio of it would be no measurement.
  const formatSufficiency = (zone) => (zone.paler_than == null ? zone.sufficiency.toFixed(2) : "low");
  const columns = [
    { name: "id", title: capitalise(noun), width: idWidth, isText: true, format: (zone) => zone.id },
    {
      name: "mean",
      title: summary.ranking ? "Relative" : formatUnit(summary),
      description: `Mean ${summary.label}, with its 90 % interval`,
      width: 7.2,
      getKey: getZoneRank,
      isAlarming: (zone) => zone.paler_than != null || zone.cover === 0,
      format: (zone) => formatZoneValue(zone, summary),
    },
    {
      name: "change",
      title: changeUnit ? "Rank change" : "Change",
      description: `Since the previous date, in ${changeUnit || formatUnit(summary)}`,
      width: changeUnit ? 7.6 : 7,
      getKey: getChangeRank,
      isAlarming: (zone) => zone.marked === "fell" || zone.marked === "lost",
      format: (zone) => formatZoneChange(zone, summary, changeUnit),
    },
    {
      name: "sufficiency",
      title: "Sufficiency",
      description: "The mean over that of the reference",
      width: 7,
      format: formatSufficiency,
    },
    {
      name: "below",
      title: `% under ${threshold}`,
      description: `The share of its leaf area that is under the threshold of ${threshold} ${formatUnit(summary)}`,
      width: 7,
      worstDirection: -1,
      format: formatFraction("below"),
    },
    {
      name: "cover",
      title: "Cover",
      description: "The share of the ground with plants",
      width: 4.8,
      format: formatFraction("cover"),
    },
    {
      name: "vigour",
      title: "Vigour",
      description: "The NDVI of the plants",
      format: (zone) => zone.vigour.toFixed(2),
    },
    {
      name: "looks",
      title: "Looks",
      description: "The number of frames that show it",
      format: (zone) => String(zone.looks),
    },
    {
      name: "looks_sd",
      title: "Looks SD",
      description: "The spread between those frames",
      width: 6.2,
      worstDirection: -1,
      format: (zone) => formatEstimate(zone.looks_sd, summary),
    },
    {
      name: "note",
      title: "Note",
      width: 18,
      isText: true,
      getKey: (zone) => zone.note || null,
      format: (zone) => zone.note,
    },
  ];
  return columns
    .filter(({ name }) => name === "mean" || name in zones[0])
    .map((column) => ({ width: 5.4, worstDirection: 1, getKey: (zone) => zone[column.name], ...column }));
}

export const formatCell = (zone, column) =>
  column.name === "mean" || column.getKey(zone) != null ? column.format(zone) : "";

/** Return `zones` sorted by `column`, ascending if `direction` is 1. Zones without a value are last either way. */
export function sortZones(zones, column, direction) {
  const compare = column.isText ? collator.compare : (first, second) => first - second;
  const keyed = zones.map((zone) => ({ zone, key: column.getKey(zone) }));
  const sorted = keyed
    .filter(({ key }) => key != null)
    .sort((first, second) => direction * compare(first.key, second.key));
  return [...sorted, ...keyed.filter(({ key }) => key == null)].map(({ zone }) => zone);
}
