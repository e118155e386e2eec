// The page's controls: choosing trials, sorting, copying, the theme and printing.

function sortBy(heading) {
  const descending = heading.ariaSort ? heading.ariaSort === "ascending" : heading.classList.contains("number");
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = descending ? "descending" : "ascending";
  const keyOf = (row) => {
    const said = row.cells[heading.cellIndex].textContent.trim();
    return /^[-–]?(\d|$)/.test(said) ? parseFloat(said) : said;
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
    // A drag that selects a value ends in a click too.
    row.onclick = ({ target }) => target.closest("a, input") || String(getSelection()) || go(linkTo("trial", [trial]));
    row.querySelector("input").onchange = ({ target }) => choose(target.checked ? [...shown.trials, trial] : without(trial));
  }
}

async function copy(button) {
  const code = button.closest(".copyable").querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // A sandboxed frame, such as MLflow's, has no clipboard.
    getSelection().selectAllChildren(code);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function drawAll() {
  palette.clear();
  if (byId("trials")) drawStudy();
  if (shown.trials.length) showCurves(shown.trials);
}

// Charts have a fixed size and fixed colours, so they are drawn again for the paper.
onbeforeprint = onafterprint = ({ type }) => {
  document.documentElement.classList.toggle("printing", type === "beforeprint");
  drawAll();
};

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const { style } = document.documentElement;
// A sandboxed frame, such as MLflow's, has no storage.
const storage = (() => { try { return localStorage; } catch { return {}; } })();
style.colorScheme = storage.autotuneTheme ?? "";
prefersDark.onchange = drawAll;
byId("theme").onclick = () => {
  const dark = style.colorScheme ? style.colorScheme === "dark" : prefersDark.matches;
  storage.autotuneTheme = style.colorScheme = dark ? "light" : "dark";
  drawAll();
};
for (const button of document.querySelectorAll(".copyable button")) button.onclick = () => copy(button);
if (byId("trials")) wireTable(byId("trials"));
if (byId("picker")) {
  byId("picker").onchange = ({ target }) => {
    const [picked, [first, ...others]] = [byKey.get(target.value), shown.trials];
    choose([picked, ...others.map((other) => (other === picked ? first : other))]);
  };
  byId("add").onclick = () => byId("overlay").value && choose([...new Set([...shown.trials, byKey.get(byId("overlay").value)])]);
}
if (byId("responses")) {
  byId("responses-part").oninput = ({ target }) => (target.id === "response-step" ? choose(shown.trials, target.value) : listResponses());
}
drawAll();
follow(!history.state);
document.body.dataset.drawn = "true";
