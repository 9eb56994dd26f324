// Per-sequence values: the heat map, and the comparison of two trackers.
const getMeasureName = () => query("#measure").value;
const getMeasure = () => data.measures[getMeasureName()];
const formatCategory = (text) => `${text} `; // without the space, Plotly drops a name such as "constructor"
const formatSequenceNames = (sequences) => sequences.map((sequence) => formatCategory(escapeText(data.sequences[sequence].name)));

function buildHeatMap(width) {
  const { values, higher_is_better: higherIsBetter, bounded } = getMeasure();
  const trackers = getVisibleTrackers();
  const getValues = (sequence) => trackers.map((tracker) => values[tracker][sequence]).filter((value) => value !== null);
  const meanQualities = data.sequences.map((_, sequence) => (higherIsBetter ? 1 : -1) * computeMean(getValues(sequence)) || 0);
  const sequences = getVisibleSequences().sort((a, b) => meanQualities[a] - meanQualities[b]);
  const finite = sequences.flatMap(getValues).filter((value) => !isInfinite(value)).sort((a, b) => a - b);
  // The scale ends at the 97th percentile, so that one outlier does not dominate it.
  const [zmin, zmax] = bounded ? [0, 1] : [Math.min(finite[0] ?? 0, 0), finite[Math.floor(0.97 * (finite.length - 1))] || finite.at(-1) || 1];
  const trace = {
    type: "heatmap",
    meta: { trackers, sequences },
    x: formatSequenceNames(sequences),
    y: trackers.map((tracker) => formatCategory(wrapText(data.trackers[tracker].name, isNarrow(width) ? 18 : 44))),
    z: trackers.map((tracker) => sequences.map((sequence) => values[tracker][sequence])),
    zmin,
    zmax,
    colorscale: [[0, "#fde9c8"], [0.5, "#5fa8c8"], [1, "#0b3560"]],
    reversescale: !higherIsBetter,
    colorbar: { thickness: 10, title: { text: `${escapeText(getMeasureName())}: darker is better`, side: "right" } },
    text: trackers.map((tracker) => sequences.map((sequence) => formatValue(values[tracker][sequence]))),
    hovertemplate: "%{y}<br>%{x}: %{text}<extra></extra>",
    hoverongaps: false,
  };
  const lineCount = Math.max(1, ...trace.y.map((name) => name.split("<br>").length));
  const layout = {
    title: `${getMeasureName()} by sequence${formatAttributeSuffix()}`,
    height: Math.max(300, 170 + (4 + 15 * lineCount) * trackers.length),
    xaxis: { type: "category", showgrid: false, tickfont: { size: 10 }, tickangle: -60 },
    yaxis: { type: "category", showgrid: false, autorange: "reversed", dtick: 1, tickfont: { size: 11 } },
  };
  return { traces: [trace], layout };
}

function buildComparison() {
  const { values, higher_is_better: higherIsBetter } = getMeasure();
  const [first, second] = queryAll("#first-tracker, #second-tracker").map((select) => +select.value);
  const computeDifference = (sequence) => values[first][sequence] - values[second][sequence];
  const sequences = getVisibleSequences()
    .filter((sequence) => values[first][sequence] !== null && values[second][sequence] !== null)
    .sort((a, b) => (higherIsBetter ? 1 : -1) * (computeDifference(a) - computeDifference(b)));
  const differences = sequences.map(computeDifference);
  const winners = differences.map((difference) => (difference === 0 ? null : difference > 0 === higherIsBetter ? first : second));
  const [wins, losses] = [first, second].map((tracker) => winners.filter((winner) => winner === tracker).length);
  const maxFinite = Math.max(...differences.filter((difference) => !isInfinite(difference)).map(Math.abs), 0) || 1;
  const trace = {
    type: "bar",
    meta: { sequences },
    x: formatSequenceNames(sequences),
    y: differences.map((difference) => (isInfinite(difference) ? 1.2 * Math.sign(difference) * maxFinite : difference)),
    customdata: differences.map(formatValue),
    marker: { color: winners.map((winner) => data.trackers[winner ?? first].colour) },
    hovertemplate: "%{x}: %{customdata}<extra></extra>",
  };
  const suffix = formatAttributeSuffix();
  const layout = {
    title: `${data.trackers[first].name} is better on ${formatSequenceCount(wins)}, and ${data.trackers[second].name} on ${losses}${suffix && `,${suffix}`}`,
    height: 340,
    xaxis: { type: "category", tickfont: { size: 10 }, tickangle: -60 },
    yaxis: { title: { text: `${escapeText(getMeasureName())} difference` } },
  };
  return { traces: [trace], layout };
}

// Offer the visible trackers for the comparison, and keep the current pair where it is still visible.
function updatePairOptions() {
  const trackers = getVisibleTrackers();
  const selects = queryAll("#first-tracker, #second-tracker");
  const pair = selects.map((select, index) => (select.value === "" ? data.initial_pair[index] : +select.value));
  const unused = trackers.filter((tracker) => !pair.includes(tracker));
  query("#pair").hidden = trackers.length < 2;
  selects.forEach((select, index) => {
    select.replaceChildren(...trackers.map((tracker) => new Option(data.trackers[tracker].name, tracker)));
    select.value = trackers.includes(pair[index]) ? pair[index] : unused.shift();
  });
}

function initHeatMap() {
  query("#measure").append(...Object.keys(data.measures).map((name) => new Option(name, name)));
  query("#measure").value = data.initial_measure;
  query("#by-sequence").onchange = () => invalidateCharts(query("#by-sequence"));
  addChart(query("#heat-map"), () => `${getMeasureName()} by sequence`, buildHeatMap, ({ data: trace, pointIndex }) => openSequence(trace.meta.sequences[pointIndex[1]]));
  addChart(query("#comparison"), () => "comparison", buildComparison, ({ data: trace, pointIndex }) => openSequence(trace.meta.sequences[pointIndex]));
  listeners.push(updatePairOptions);
  const showDefinition = () => (query("#measure-definition").textContent = `${data.glossary[getMeasureName()]}.`);
  query("#measure").onchange = showDefinition;
  showDefinition();
}
