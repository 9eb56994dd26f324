// The reader's selection, and the toolbar that edits it. Trackers, attributes and sequences are indices into `data`.
"use strict";
const query = (selector, root = document) => root.querySelector(selector);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const data = JSON.parse(query("#data").textContent);
const selection = { trackers: new Set(), attributes: new Set(), focusedTracker: null };
const listeners = []; // each updates one part of the page after the selection changes

const updatePage = () => listeners.forEach((listener) => listener());
const getVisibleTrackers = () => [...data.trackers.keys()].filter((tracker) => selection.trackers.has(tracker));
const getSelectedAttributeNames = () => [...selection.attributes].map((attribute) => data.attributes[attribute]);
const getVisibleSequences = () =>
  [...data.sequences.keys()].filter(
    (sequence) => !selection.attributes.size || data.sequences[sequence].attributes.some((attribute) => selection.attributes.has(attribute)),
  );

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function downloadFile(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  createElement("a", { href, download: name }).click();
}

function focusTracker(tracker) {
  selection.focusedTracker = tracker;
  updatePage();
}

function scrollToFocusedRow() {
  query(`tr[data-tracker="${selection.focusedTracker}"]`)?.scrollIntoView({ block: "center" });
}

// Return the trackers best first: in page order or, if attributes are selected, by the primary measure on those.
function rankTrackers() {
  const trackers = [...data.trackers.keys()];
  if (!selection.attributes.size) return trackers;
  const measure = data.measures[queryAll("#main th").map((heading) => heading.textContent).find(isMeasure)];
  const sequences = getVisibleSequences();
  const qualities = trackers.map((tracker) => {
    const values = sequences.map((sequence) => measure.values[tracker][sequence]);
    const value = computeSubsetValue(measure, tracker, sequences) ?? (values.includes(null) ? null : computeMean(values));
    return value === null ? -Infinity : (measure.higher_is_better ? 1 : -1) * value;
  });
  return trackers.sort((a, b) => qualities[b] - qualities[a] || 0);
}

// Bind the checkboxes of `menu` to the set `selected`. `formatSummary` returns the menu's title.
function initMenu(menu, selected, formatSummary) {
  const checkboxes = queryAll("input[type=checkbox]", menu);
  menu.addEventListener("change", ({ target }) => {
    if (target.type !== "checkbox") return;
    selected[target.checked ? "add" : "delete"](+target.value);
    updatePage();
  });
  for (const button of queryAll("[data-preset]", menu)) {
    button.onclick = () => {
      const { preset } = button.dataset;
      const best = preset === "best" ? rankTrackers().slice(0, 5) : [];
      selected.clear();
      checkboxes.forEach((checkbox, index) => {
        if (preset === "all" && !checkbox.parentNode.hidden) selected.add(index);
        if (preset === "best" && (best.includes(index) || data.trackers[index].is_highlighted)) selected.add(index);
      });
      updatePage();
    };
  }
  document.addEventListener("click", ({ target }) => menu.contains(target) || (menu.open = false));
  document.addEventListener("keydown", ({ key }) => key === "Escape" && (menu.open = false));
  listeners.push(() => {
    checkboxes.forEach((checkbox, index) => (checkbox.checked = selected.has(index)));
    query("summary", menu).textContent = formatSummary();
  });
}

function initToolbar() {
  data.trackers.forEach((tracker, index) => tracker.is_visible && selection.trackers.add(index));
  initMenu(query("#tracker-menu"), selection.trackers, () => `Trackers: ${selection.trackers.size} of ${data.trackers.length}`);
  if (query("#attribute-menu")) {
    initMenu(query("#attribute-menu"), selection.attributes, () => `Attributes: ${getSelectedAttributeNames().join(", ") || "all"}`);
  }
  query("#tracker-search").oninput = ({ target }) => {
    for (const label of queryAll("#tracker-menu label")) {
      label.hidden = !label.textContent.toLowerCase().includes(target.value.toLowerCase());
    }
  };
  query("#clear-focus").onclick = () => focusTracker(null);
  query("#to-row").onclick = (event) => {
    event.preventDefault();
    scrollToFocusedRow();
  };
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  prefersDark.onchange = updatePage;
  query("#theme").onclick = () => {
    const root = document.documentElement;
    root.className = (root.className ? root.className === "dark" : prefersDark.matches) ? "light" : "dark";
    updatePage();
  };
  listeners.push(() => {
    if (!selection.trackers.has(selection.focusedTracker)) selection.focusedTracker = null;
    query("#focus").hidden = selection.focusedTracker === null;
    query("#focus b").textContent = data.trackers[selection.focusedTracker]?.name;
  });
}
