// Turns numbers, dates and estimates into text.

// The same spelling as in search.py, so that a search finds what the list shows.
const MONTH_NAMES = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
const SIGNIFICANT_DIGITS = 3;
const RANKING_DECIMALS = 2;
const MAX_DECIMALS = 6;

/** Return `value` to three significant digits, or "" if there is none. */
export const formatNumber = (value) => (value == null ? "" : String(Number(value.toPrecision(SIGNIFICANT_DIGITS))));

export const formatPercentage = (fraction) => (fraction == null ? "" : `${Math.round(100 * fraction)} %`);

export const formatCount = (count, noun, plural = formatPlural(noun)) =>
  `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;

export const formatPlural = (noun) => (noun.endsWith("leaf") ? noun.replace(/f$/, "ves") : `${noun}s`);

export const capitalise = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Return the local day of the ISO 8601 `timestamp`, such as "15 Jun 2026". */
export function formatDate(timestamp) {
  if (!timestamp) return "no date";
  const date = new Date(timestamp);
  return `${date.getDate()} ${MONTH_NAMES[date.getMonth()]} ${date.getFullYear()}`;
}

export function formatDateTime(timestamp) {
  if (!timestamp) return formatDate(timestamp);
  return `${formatDate(timestamp)}, ${new Date(timestamp).toTimeString().slice(0, 5)}`;
}

/** Return `value`, which is in the unit of the map `summary`. All values of one map have the same number of decimals. */
export function formatEstimate(value, summary) {
  if (summary.ranking) return value.toFixed(RANKING_DECIMALS);
  const magnitude = Math.floor(Math.log10(Math.abs(summary.p98 || summary.mean || 1)));
  return value.toFixed(Math.min(Math.max(SIGNIFICANT_DIGITS - 1 - magnitude, 0), MAX_DECIMALS));
}

/** Return what follows an estimate of the map `summary`. */
export const formatUnit = (summary) => summary.unit || summary.target;

/** Return `change` with its sign. With `changeUnit`, it is in percentiles, and not in the unit of the map. */
export function formatChange(change, summary, changeUnit) {
  const text = changeUnit ? Math.abs(change).toFixed(0) : formatEstimate(Math.abs(change), summary);
  if (Number(text) === 0) return text;
  return `${change < 0 ? "−" : "+"}${text}`;
}

/** Return the change of `zone`, or "". The mean of an "under X" zone is only a rank, so its change has no size. */
export function formatZoneChange(zone, summary, changeUnit) {
  if (zone.marked === "lost") return "lost plants";
  if (zone.paler_than != null) return zone.marked === "fell" ? "fell" : "";
  return zone.change == null ? "" : formatChange(zone.change, summary, changeUnit);
}

/** Return an estimate with the half-width of its interval, or only the limit `palerThan` if it is a rank under that. */
export function formatInterval({ estimate, uncertainty, palerThan }, summary) {
  if (palerThan != null) return `under ${formatEstimate(palerThan, summary)}`;
  const halfWidth = uncertainty && summary.verdict !== "unfit" ? ` ± ${formatEstimate(uncertainty, summary)}` : "";
  return `${formatEstimate(estimate, summary)}${halfWidth}`;
}

/** Return the mean of `zone` with its interval, or why it has none. */
export function formatZoneValue(zone, summary) {
  if (zone.mean == null) return zone.cover === 0 ? "no plants" : "no value";
  return formatInterval({ estimate: zone.mean, uncertainty: zone.uncertainty, palerThan: zone.paler_than }, summary);
}

export function formatDistance(metres) {
  if (metres >= 1000) return `${formatNumber(metres / 1000)} km`;
  if (metres >= 1) return `${formatNumber(metres)} m`;
  return metres >= 0.01 ? `${formatNumber(metres * 100)} cm` : `${formatNumber(metres * 1000)} mm`;
}
