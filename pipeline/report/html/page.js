"use strict";
// Charts are drawn when first shown, so a page with many plans opens as fast as a page with one.
function drawShownCharts() {
  for (const holder of document.querySelectorAll(".chart:not(.drawn)")) {
    if (holder.offsetParent === null) continue;
    const figure = JSON.parse(holder.firstElementChild.textContent);
    holder.classList.add("drawn");
    holder.style.height = `${figure.layout.height}px`;
    // Once the chart is drawn, it says so, which a test or a screenshot can wait for.
    Plotly.newPlot(holder, figure.data, figure.layout, {
      responsive: true,
      displaylogo: false,
      modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    }).then(() => holder.classList.add("ready"));
  }
}

function choosePlan(rank) {
  for (const element of document.querySelectorAll("[data-plan], [data-rank]")) {
    element.classList.toggle("chosen", (element.dataset.plan ?? element.dataset.rank) === rank);
  }
  drawShownCharts();
}

for (const row of document.querySelectorAll("[data-rank]")) {
  row.tabIndex = 0;
  row.addEventListener("click", () => choosePlan(row.dataset.rank));
  row.addEventListener("keydown", (event) => event.key === "Enter" && choosePlan(row.dataset.rank));
}
drawShownCharts();

// Only the ranking scrolls, so that the page still opens at its top.
const chosenRow = document.querySelector("tr.chosen");
if (chosenRow) {
  const box = chosenRow.closest(".scroll");
  box.scrollTop = chosenRow.offsetTop - (box.clientHeight - chosenRow.offsetHeight) / 2;
}
