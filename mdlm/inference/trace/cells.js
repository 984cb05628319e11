// Draws one step of a trace in `canvas`. Each cell is [text, status, confidence].
function drawCells(canvas, cells, grid) {
  const side = Math.sqrt(cells.length), box = Math.sqrt(side);
  canvas.classList.toggle("grid", grid);
  canvas.style.setProperty("--side", side);
  canvas.replaceChildren(...cells.map(([text, status, confidence], index) => {
    const span = document.createElement("span");
    span.className = status;
    span.textContent = status === "masked" ? "·" : status === "given" ? text : text.replaceAll("\n", "↵\n");
    span.dataset.confidence = confidence === null ? "" : confidence.toFixed(2);
    span.title = confidence === null ? status : `${status}, confidence ${confidence}`;
    span.style.setProperty("--confidence", `${100 * confidence}%`);
    const row = Math.floor(index / side) + 1, column = (index % side) + 1;
    span.classList.toggle("right", grid && column % box === 0 && column < side);
    span.classList.toggle("bottom", grid && row % box === 0 && row < side);
    return span;
  }));
}
