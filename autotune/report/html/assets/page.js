// The page's controls: choosing trials, sorting, copying, the theme and printing.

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
    const trial = byKey.get(row.dataset.key);
    row.addEventListener("click", ({ target }) => target.closest("a, input") || go([trial], "trial"));
    row.querySelector("input").onchange = ({ target }) => go(target.checked ? [...chosen, trial] : chosen.filter((other) => other !== trial));
  }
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

function drawAll(whole = false) {
  palette.clear();
  if (data.study && data.trials.length) drawStudy();
  showChosen(whole);
}

// Charts have a fixed size and fixed colours, so they are drawn again for the paper.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("details:not([open], .whole)")];
  for (const details of unfolded) details.open = true;
  document.documentElement.classList.add("printing");
  drawAll(true);
});
addEventListener("afterprint", () => {
  for (const details of unfolded) details.open = false;
  document.documentElement.classList.remove("printing");
  drawAll();
});

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => drawAll();
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
  style.colorScheme = dark ? "light" : "dark";
  drawAll();
};
for (const button of document.querySelectorAll(".copyable button")) button.onclick = () => copy(button);
if (byId("trials")) wireTable(byId("trials"));
if (byId("picker")) {
  byId("picker").onchange = ({ target }) => go([byKey.get(target.value), ...chosen.slice(1)]);
  byId("overlay").onchange = ({ target }) => {
    if (target.value) go([...chosen, byKey.get(target.value)]);
    target.value = "";
  };
}
for (const fold of document.querySelectorAll(".fold")) {
  fold.open = innerWidth > 660;
  fold.ontoggle = () => fold.open && fold.querySelector(".chart:empty") && drawStudy();
}
drawAll();
follow(true);
document.body.dataset.drawn = "true";
