// The entry point, and printing with every column and chart.
function preparePrint() {
  isPrinting = true;
  for (const table of queryAll("table")) table.style.setProperty("--print-zoom", Math.min(1, PRINT_WIDTH / (0.85 * table.offsetWidth) || 1));
  queryAll(".chart").filter((node) => node.clientWidth).forEach(drawChart);
}

function finishPrint() {
  isPrinting = false;
  invalidateCharts();
}

initToolbar();
initTables();
initCharts();
if (data.sequences) {
  initHeatMap();
  initViewer();
}
listeners.push(invalidateCharts);
updatePage();
addEventListener("beforeprint", preparePrint);
addEventListener("afterprint", finishPrint);
