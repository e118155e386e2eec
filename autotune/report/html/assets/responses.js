// Browsing a trial's training responses by step and reward.

const RESPONSES_A_PAGE = 8;
const rewardText = (reward) => (reward === null ? "unscored" : `reward ${short(reward)}`);

function turnRow({ role, content }) {
  const text = role === "assistant" ? responseText(content) : element("p", "soft", content);
  return element("div", "turn", element("span", "note", role), text);
}

function responseRow(one) {
  const figures = [
    one.pick === "typical" ? "" : `${one.pick} of its step`,
    ...Object.entries(one.components).map(([name, value]) => `${name} ${short(value)}`),
    one.advantage === null ? "" : `advantage ${short(one.advantage)}`,
    one.truncated ? "cut off" : "",
  ];
  const head = element("b", "", `step ${one.step}, ${rewardText(one.reward)}`);
  const said = one.messages?.map(turnRow) ?? [element("p", "soft", one.prompt), responseText(one.response)];
  return element("li", "card", element("p", "note", head, ["", ...figures.filter(Boolean)].join(" · ")), ...said);
}

function listResponses(from = 0) {
  const step = byId("response-step").value;
  const [low, high] = ["reward-from", "reward-to"].map((id) => byId(id).valueAsNumber);
  // By the reward as it is shown, which is what people type.
  const within = ({ reward }) => (reward === null ? isNaN(low) && isNaN(high) : !(short(reward) < low || short(reward) > high));
  const found = shown.trials[0].responses.shown.filter((one) => (step === "" || one.step === Number(step)) && within(one));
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
    byId(id).onclick = () => possible && listResponses(start);
  }
}

function showResponses(unfiltered) {
  const { shown: kept, recorded } = shown.trials[0].responses;
  const steps = [...new Set(kept.map((one) => one.step))];
  const [nearest] = steps.toSorted((one, other) => Math.abs(one - shown.step) - Math.abs(other - shown.step));
  const notes = ["A sample of each step, from its best to its worst. What the model did not write is grey."];
  if (kept.length < recorded) notes.push(`This page has room for ${kept.length} of the ${recorded} on record; a report of the trial's own folder has more.`);
  if (shown.step && nearest !== Number(shown.step)) notes.unshift(`This page has none of step ${shown.step}; the nearest is step ${nearest}.`);
  byId("responses-note").textContent = kept.length ? notes.join(" ") : "None was recorded.";
  byId("responses-part").hidden = !kept.length;
  byId("response-step").replaceChildren(new Option("All", ""), ...steps.map((step) => new Option(step, step, false, shown.step && step === nearest)));
  if (unfiltered) byId("reward-from").value = byId("reward-to").value = "";
  listResponses();
}
