const table = document.getElementById("zones");
const body = table.tBodies[0];
const more = document.getElementById("more");
let shown = more ? Number(more.dataset.step) : Infinity;

// Laying out thousands of rows is slow, so only the first ones are shown until the reader asks or prints.
function reveal(rows) {
  rows.forEach((row, position) => (row.hidden = position >= shown));
  if (more) more.hidden = shown >= rows.length;
}

more?.addEventListener("click", () => {
  shown *= 3;
  reveal([...body.rows]);
});

const collator = new Intl.Collator(undefined, { numeric: true });
for (const heading of table.tHead.rows[0].cells) {
  heading.addEventListener("keydown", (event) => event.key === "Enter" && heading.click());
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const keyed = [...body.rows].map((row) => {
      const cell = row.cells[heading.cellIndex];
      return { row, number: parseFloat(cell.dataset.key), text: cell.textContent };
    });
    // Cells with no number go last in both directions.
    keyed.sort(
      (a, b) =>
        isNaN(a.number) - isNaN(b.number) ||
        sign * (isNaN(a.number) ? collator.compare(a.text, b.text) : a.number - b.number),
    );
    const rows = keyed.map(({ row }) => row);
    body.replaceChildren();
    reveal(rows);
    for (const row of rows) body.append(row);
  });
}
