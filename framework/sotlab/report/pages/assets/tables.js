// Sorting, filtering and saving tables, and recomputing the main table on the selected attributes.
const isInfinite = (value) => Math.abs(value) > 1e90; // stands for infinity, such as an error after a crash
const isMeasure = (heading) => Object.hasOwn(data.measures, heading);
const formatValue = (value) => (value === null ? "-" : isInfinite(value) ? `${value < 0 ? "-" : ""}inf` : value.toFixed(Math.abs(value) < 10 ? 3 : 1));
const computeSum = (values) => values.reduce((total, value) => total + value, 0);
const computeMean = (values) => computeSum(values) / values.length;
const formatSequenceCount = (count) => `${count} sequence${count === 1 ? "" : "s"}`;
const formatAttributeSuffix = () => (selection.attributes.size ? ` on ${getSelectedAttributeNames().join(", ")}` : "");
const compareText = new Intl.Collator(undefined, { numeric: true }).compare;

function sortTable(heading, direction) {
  const body = heading.closest("table").tBodies[0];
  const entries = [...body.rows].map((row) => {
    const text = row.cells[heading.cellIndex].textContent;
    return { row, text, number: parseFloat(text.replace("−", "-").replace("inf", "Infinity")) };
  });
  const isEmpty = ({ text }) => /^[-–]?$/.test(text);
  const isNumeric = heading.cellIndex > 0 && entries.every((entry) => isEmpty(entry) || !Number.isNaN(entry.number));
  const compare = (a, b) => (isNumeric ? a.number - b.number || 0 : compareText(a.text, b.text));
  entries.sort((a, b) => isEmpty(a) - isEmpty(b) || (direction === "ascending" ? compare(a, b) : compare(b, a)));
  body.append(...entries.map((entry) => entry.row));
  queryAll("th", heading.parentNode).forEach((other) => (other.ariaSort = other === heading ? direction : null));
}

function restoreSort(table) {
  const heading = query("th[aria-sort]", table);
  if (heading) sortTable(heading, heading.ariaSort);
}

function toggleSort(heading) {
  const bestFirst = data.measures?.[heading.textContent]?.higher_is_better || ["FPS", "Throughput"].includes(heading.textContent) ? "descending" : "ascending";
  sortTable(heading, { ascending: "descending", descending: "ascending" }[heading.ariaSort] ?? bestFirst);
}

// Download the visible cells of `container` as CSV. Text that a spreadsheet would evaluate gets an apostrophe.
function saveTable(container) {
  const formatField = ({ textContent: text }) => {
    const isFormula = /^[=+\-@\t\r]/.test(text) && !/^[-+]?[\d.]*%?$/.test(text);
    return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
  };
  const lines = queryAll("tr:not([hidden])", container).map((row) => queryAll(":scope > :not([hidden])", row).map(formatField).join(","));
  downloadFile(`${container.dataset.name}${formatAttributeSuffix()}.csv`, "text/csv", `\ufeff${lines.join("\r\n")}\r\n`);
}

function filterColumns(table, isVisible) {
  const hidden = [...table.rows[0].cells].map((heading, column) => !isVisible(heading.textContent, column));
  for (const row of table.rows) hidden.forEach((isHidden, column) => (row.cells[column].hidden = isHidden));
}

function fitNameColumn(table) {
  const maxLength = Math.max(...[...table.rows].map((row) => row.cells[0].textContent.length));
  table.style.setProperty("--name-width", `${maxLength + 4}ch`);
}

// Return `measure` of `tracker` on `sequences`. A pooled measure is known for single attributes only, and else null.
function computeSubsetValue(measure, tracker, sequences) {
  if (selection.attributes.size === 1) return measure.by_attribute[[...selection.attributes][0]][tracker];
  const values = sequences.map((sequence) => measure.values[tracker][sequence]);
  return measure.reduction && !values.includes(null) ? { mean: computeMean, sum: computeSum }[measure.reduction](values) : null;
}

function initAttributeFilter() {
  const table = query("#main table");
  const headings = [...table.rows[0].cells].map((heading) => heading.textContent);
  const originalTexts = new Map([...table.tBodies[0].rows].map((row) => [row, [...row.cells].map((cell) => cell.textContent)]));
  let previousNames = "";
  listeners.push(() => {
    const names = getSelectedAttributeNames();
    if (previousNames === names.join()) return;
    previousNames = names.join();
    const sequences = getVisibleSequences();
    document.body.classList.toggle("on-subset", names.length > 0);
    for (const [row, texts] of originalTexts) {
      headings.forEach((heading, column) => {
        if (!column || !isMeasure(heading)) return;
        row.cells[column].textContent = names.length ? formatValue(computeSubsetValue(data.measures[heading], +row.dataset.tracker, sequences)) : texts[column];
      });
    }
    filterColumns(table, (heading, column) => !names.length || !column || isMeasure(heading));
    const sortedHeading = query("th[aria-sort]:not([hidden])", table);
    const primaryHeading = table.rows[0].cells[headings.findIndex(isMeasure)];
    table.tBodies[0].append(...originalTexts.keys());
    if (sortedHeading) sortTable(sortedHeading, sortedHeading.ariaSort);
    else if (names.length) sortTable(primaryHeading, data.measures[primaryHeading.textContent].higher_is_better ? "descending" : "ascending");
    for (const attributeTable of queryAll("#attributes table")) {
      filterColumns(attributeTable, (_, column) => !names.length || !column || selection.attributes.has(column - 1));
    }
    const poolingNote = names.length > 1 ? " A measure that pools frames has a value only for one attribute at a time." : "";
    query("#subset").hidden = !names.length;
    query("#subset").textContent =
      `On the ${formatSequenceCount(sequences.length)} with ${names.join(" or ")}.${poolingNote} ` +
      `Ranks, significance tests and other results that need all sequences are hidden; to test this subset, run the job with sequences=[${names}].`;
  });
}

function initTables() {
  queryAll("table:has(th)").forEach(fitNameColumn);
  document.addEventListener("keydown", (event) => {
    if (!event.target.matches("th") || !["Enter", " "].includes(event.key)) return;
    event.preventDefault();
    toggleSort(event.target);
  });
  document.addEventListener("click", ({ target }) => {
    if (target.matches("th")) toggleSort(target);
    if (target.matches(".data-table .save")) saveTable(target.closest(".data-table"));
    if (target.matches("a.name")) focusTracker(+target.closest("tr").dataset.tracker);
  });
  listeners.push(() => {
    for (const row of queryAll("tr[data-tracker]")) {
      row.hidden = !selection.trackers.has(+row.dataset.tracker);
      row.classList.toggle("focused", +row.dataset.tracker === selection.focusedTracker);
    }
  });
  if (query("#attribute-menu")) initAttributeFilter();
}
