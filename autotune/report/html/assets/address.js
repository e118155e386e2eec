// The address holds the section, the chosen trials and a step: #responses?trials=3,5&step=6.

const byKey = new Map(data.trials.map((trial, index) => [trial.key, Object.assign(trial, { index })]));
const keysOf = (trials) => trials.map((trial) => trial.key).join(",");
const linkTo = (section, trials, step = "") => `#${section}?trials=${keysOf(trials)}${step === "" ? "" : `&step=${step}`}`;
const shown = { section: "", trials: [], step: "" };

function go(link, scroll = true) {
  if (link !== location.hash) history.pushState(null, "", new URL(link, location.href));
  follow(scroll);
}

const without = (trial) => shown.trials.filter((other) => other !== trial);

// Changes what is shown, and stays in place.
const choose = (trials, step = shown.step) => go(linkTo(shown.section || "trial", trials.length ? trials : shown.trials, step), false);

function follow(scroll) {
  history.replaceState("visited", "");
  const [section, rest] = location.hash.slice(1).split("?");
  const query = new URLSearchParams(rest);
  const named = [...new Set(query.get("trials")?.split(",").filter(Boolean))];
  const [known, missing] = [true, false].map((exists) => named.filter((key) => byKey.has(key) === exists));
  const trials = (known.length ? known : data.opening).map((key) => byKey.get(key));
  const before = { ...shown };
  Object.assign(shown, { section, trials, step: query.get("step") ?? "" });
  byId("missing").textContent = missing.length ? `This report has no trial ${missing.join(" or ")}.` : "";
  for (const link of document.querySelectorAll("nav a")) link.setAttribute("href", linkTo(link.hash.slice(1).split("?")[0], trials, shown.step));
  for (const row of byId("trials")?.tBodies[0].rows ?? []) {
    row.querySelector("input").checked = trials.includes(byKey.get(row.dataset.key));
    row.ariaCurrent = row.dataset.key === trials[0].key ? "true" : null;
  }
  if (keysOf(trials) !== keysOf(before.trials)) showTrials(trials);
  if (byId("responses") && (trials[0] !== before.trials[0] || shown.step !== before.step)) showResponses(scroll);
  const target = scroll && section && byId(section);
  if (!target) return;
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView();
}

// On the way back, the browser itself returns to where one was.
addEventListener("popstate", () => follow(!history.state));
addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.hash);
});
