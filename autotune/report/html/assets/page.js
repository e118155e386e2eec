// The page's controls: picking a trial, sorting, copying and the theme.

data.trials.forEach((trial, index) => Object.assign(trial, { index }));
let picked = Math.max(data.trials.findIndex((trial) => trial.best), 0);

function pick(index, scroll = false) {
  picked = index;
  if (data.study) {
    byId("picker").value = index;
    for (const row of byId("trials").tBodies[0].rows) row.ariaCurrent = Number(row.dataset.index) === index ? "true" : null;
  }
  showTrial(data.trials[index]);
  if (scroll) byId("trial").scrollIntoView();
}

function sortBy(heading) {
  const descending = heading.ariaSort ? heading.ariaSort === "ascending" : heading.classList.contains("number");
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = descending ? "descending" : "ascending";
  const keyOf = (row) => {
    const { dataset, textContent } = row.cells[heading.cellIndex];
    return "sort" in dataset ? parseFloat(dataset.sort) : textContent;
  };
  // Numbers, then words, then blanks, whichever way the column runs.
  const group = (key) => (typeof key === "string" ? 1 : Number.isNaN(key) ? 2 : 0);
  const within = (one, other) => (typeof one === "string" ? one.localeCompare(other) : one - other || 0);
  const body = byId("trials").tBodies[0];
  const rows = [...body.rows].map((row) => [keyOf(row), row]);
  rows.sort(([one], [other]) => group(one) - group(other) || within(one, other) * (descending ? -1 : 1));
  body.append(...rows.map(([, row]) => row));
}

function wireTable(table) {
  for (const heading of table.tHead.rows[0].cells) heading.onclick = () => sortBy(heading);
  for (const row of table.tBodies[0].rows) {
    row.onclick = () => pick(Number(row.dataset.index), true);
    row.onkeydown = (event) => event.key === "Enter" && row.click();
  }
  byId("picker").onchange = (event) => pick(Number(event.target.value));
}

async function copy(button) {
  const code = button.closest(".copyable").querySelector("code");
  button.dataset.label ??= button.textContent;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // A sandboxed frame, such as MLflow's, has no clipboard.
    code.hidden = false;
    getSelection().selectAllChildren(code);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = button.dataset.label), 1500);
}

function drawAll() {
  palette.clear();
  if (!data.trials.length) return;
  if (data.study) drawStudy();
  pick(picked);
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = drawAll;
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
  style.colorScheme = dark ? "light" : "dark";
  drawAll();
};
for (const button of document.querySelectorAll(".copyable button")) button.onclick = () => copy(button);
if (byId("trials")) wireTable(byId("trials"));
drawAll();
document.body.dataset.drawn = "true";
