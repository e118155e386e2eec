// Browsing a trial's training responses by step and reward.

const RESPONSES_A_PAGE = 8;

function responseRow(one) {
  const figures = [
    one.pick === "typical" ? "" : `${one.pick} of its step`,
    ...Object.entries(one.components).map(([name, value]) => `${name} ${short(value)}`),
    one.advantage === null ? "" : `advantage ${short(one.advantage)}`,
    one.truncated ? "cut off" : "",
  ];
  const head = element("b", "", `step ${one.step}, ${one.reward === null ? "unscored" : `reward ${short(one.reward)}`}`);
  const said = [element("p", "soft", one.prompt), element("p", "", ...withVisibleBreaks(one.response))];
  return element("li", "card", element("p", "note", head, ["", ...figures.filter(Boolean)].join(" · ")), ...said);
}

function listResponses(responses, from = 0) {
  const step = byId("response-step").value;
  const [low, high] = ["reward-from", "reward-to"].map((id) => byId(id).valueAsNumber);
  const within = ({ reward }) => (reward === null ? Number.isNaN(low) && Number.isNaN(high) : !(reward < low || reward > high));
  const found = responses.filter((one) => (step === "" || one.step === Number(step)) && within(one));
  const sign = { step: 0, high: -1, low: 1 }[byId("response-order").value];
  const worth = (one) => one.reward ?? -Number.MAX_VALUE;
  if (sign) found.sort((one, other) => sign * (worth(one) - worth(other)));
  const to = Math.min(from + RESPONSES_A_PAGE, found.length);
  byId("response-list").replaceChildren(...found.slice(from, to).map(responseRow));
  byId("response-count").textContent = found.length ? `${from + 1} to ${to} of ${found.length}` : "None matches.";
  for (const [id, start] of [["earlier", from - RESPONSES_A_PAGE], ["later", from + RESPONSES_A_PAGE]]) {
    const possible = start >= 0 && start < found.length;
    // A button that is really disabled would drop the keyboard's focus.
    byId(id).ariaDisabled = String(!possible);
    byId(id).onclick = () => possible && listResponses(responses, start);
  }
}

function showResponses({ responses: { shown, recorded } }) {
  const kept = `This page has room for ${shown.length} of the ${recorded} on record; a report of the trial's own folder has more.`;
  const note = `A sample of each step, from its best to its worst. The prompt is grey. ${shown.length < recorded ? kept : ""}`;
  byId("responses-note").textContent = shown.length ? note : "None was recorded.";
  byId("responses-part").hidden = !shown.length;
  const parent = emptied(byId("response-chart"));
  const steps = byId("response-step");
  const before = steps.value;
  const options = [...new Set(shown.map((one) => one.step))].map((step) => new Option(step, step, false, String(step) === before));
  steps.replaceChildren(new Option("All", ""), ...options);
  byId("responses-part").oninput = () => listResponses(shown);
  listResponses(shown);
  if (!shown.some((one) => one.reward !== null)) return;
  const x = shown.map((one) => one.step);
  const points = { x, y: shown.map((one) => one.reward), customdata: x, mode: "markers", marker: { size: 6, color: colour("accent", 0.6) }, hovertemplate: "step %{x}: %{y:.4~g}<extra></extra>" };
  draw(chartCard(parent, "Reward by step", "click a point to read its step"), [points], { xaxis: axis("", { showgrid: false }), yaxis: axis("") }, (step) => {
    steps.value = step;
    listResponses(shown);
  });
}
