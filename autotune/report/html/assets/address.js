// The address holds the section and the chosen trials: #trial?trials=3,5.

data.trials.forEach((trial, index) => Object.assign(trial, { index }));
const byKey = new Map(data.trials.map((trial) => [trial.key, trial]));
const keysOf = (trials) => trials.map((trial) => trial.key).join(",");
let chosen = [];
let followed = null;

function addressed() {
  const [section, query] = location.hash.slice(1).split("?");
  const named = new Set((new URLSearchParams(query).get("trials") ?? "").split(","));
  const keys = [...named].filter((key) => byKey.has(key));
  return { section, trials: (keys.length ? keys : data.opening).map((key) => byKey.get(key)) };
}

// With no section given, the page stays where it is.
function go(trials, section) {
  if (!trials.length) return showChosen();
  location.hash = `${section ?? (addressed().section || "trial")}?trials=${keysOf([...new Set(trials)])}`;
  follow(Boolean(section));
}

function follow(scroll) {
  followed = location.hash;
  const { section, trials } = addressed();
  if (keysOf(trials) !== keysOf(chosen)) {
    chosen = trials;
    showChosen();
  }
  const target = scroll && section && byId(section);
  if (!target) return;
  target.querySelector(".fold")?.setAttribute("open", "");
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView();
}

function showChosen(whole = false) {
  if (!chosen.length) return;
  if (byId("picker")) {
    byId("picker").value = chosen[0].key;
    byId("overlay").value = "";
    for (const link of document.querySelectorAll("nav a")) link.setAttribute("href", `${link.hash.split("?")[0]}?trials=${keysOf(chosen)}`);
  }
  for (const row of byId("trials")?.tBodies[0].rows ?? []) {
    row.querySelector("input").checked = chosen.includes(byKey.get(row.dataset.key));
    row.ariaCurrent = row.dataset.key === chosen[0].key ? "true" : null;
  }
  showTrials(chosen, whole);
  if (byId("responses")) showResponses(chosen[0]);
}

addEventListener("hashchange", () => location.hash !== followed && follow(true));
// A link to the address that is already there changes nothing, but should still lead to its place.
addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && follow(true));
