// Adds searching, sorting and paging to the table of all zones. Without scripts, the page shows its first rows.
const PAGE_ROW_COUNT = 250;

const section = document.getElementById("zones");
const headings = [...section.querySelectorAll("th")];
const searchInput = section.querySelector("input");
const moreButton = section.querySelector(".count button");
const body = section.querySelector("tbody");
const allRows = JSON.parse(document.getElementById("zone-rows").textContent);
const collator = new Intl.Collator("en", { numeric: true });
let sortedRows = allRows;
let maxRowCount = body.rows.length;

/** Return the number in a cell: -Infinity for "under 30", and NaN for a cell without one. */
function parseCell(text) {
  return text.startsWith("under") ? -Infinity : parseFloat(text.replace("−", "-").replaceAll(",", ""));
}

function buildRow(texts) {
  const row = document.createElement("tr");
  texts.forEach((text, index) => Object.assign(row.insertCell(), { className: headings[index].className, textContent: text }));
  return row;
}

function renderRows() {
  const query = searchInput.value.trim().toLowerCase();
  const isMatch = (texts) => texts.some((text, index) => isSearched(index) && text.toLowerCase().includes(query));
  const matches = query ? sortedRows.filter(isMatch) : sortedRows;
  body.replaceChildren(...matches.slice(0, maxRowCount).map(buildRow));
  section.querySelector("output").value = body.rows.length.toLocaleString("en");
  moreButton.hidden = matches.length <= maxRowCount;
}

function isSearched(columnIndex) {
  return !headings[columnIndex].matches(".number, .position");
}

/** Sort by a column, and in reverse if it is already sorted by it. Cells without a number stay last. */
function sortRows(columnIndex) {
  const heading = headings[columnIndex];
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.ariaSort = direction > 0 ? "ascending" : "descending";
  const compareNumbers = (first, second) => isNaN(first) - isNaN(second) || direction * (first - second) || 0;
  const compareCells = heading.matches(".number")
    ? (first, second) => compareNumbers(parseCell(first), parseCell(second))
    : (first, second) => direction * collator.compare(first, second);
  sortedRows = [...allRows].sort((first, second) => compareCells(first[columnIndex], second[columnIndex]));
  renderRows();
}

headings.forEach((heading, index) => {
  const button = Object.assign(document.createElement("button"), { textContent: heading.textContent });
  button.addEventListener("click", () => sortRows(index));
  heading.replaceChildren(button);
});
searchInput.addEventListener("input", renderRows);
moreButton.addEventListener("click", () => {
  maxRowCount += PAGE_ROW_COUNT;
  renderRows();
});
section.querySelector(".controls").hidden = false;
renderRows();
