// The chosen trials' curves on shared axes, and the first one's incidents and samples.

const EVENTS_AT_FIRST = 20;
const DASHES = ["solid", "dash", "dot", "dashdot"];
const LINE_GLYPHS = ["━━", "╍╍", "┅┅", "╸·"];
// Six colours and four dashes, so that lines differ on paper too.
const lineStyle = (at) => ({ colour: `line-${at % 6}`, dash: DASHES[at % 4], glyph: LINE_GLYPHS[at % 4] });

const MARKS = { onset: { colour: "bad", glyph: "┆" }, checkpoint: { colour: "good", glyph: "┆" } };

function bandText([low, high]) {
  if (low === null) return `usual below ${high}`;
  return high === null ? `usual above ${low}` : `usual ${low} to ${high}`;
}

// A closed band is kept in view. An open one is not: it would flatten a curve that is far inside.
function bandedRange(values, [low, high]) {
  const all = low !== null && high !== null ? [...values, low, high] : values;
  const [least, most] = [Math.min(...all), Math.max(...all)];
  const margin = (most - least || Math.abs(most) || 1) * 0.08;
  return [least - margin, most + margin];
}

function drawCurve(node, trials, panel) {
  const [trial] = trials;
  const curves = trials.map((each) => each.curves[panel.signal] ?? { steps: [], values: [], broken: [] });
  const [values, broken] = [curves.flatMap((curve) => curve.values), curves.flatMap((curve) => curve.broken)];
  const area = { type: "rect", layer: "below", line: { width: 0 } };
  const shapes = trial.discarded.slice(0, 200).map(([x0, x1]) => ({ ...area, yref: "paper", y0: 0, y1: 1, x0, x1, fillcolor: colour("faint", 0.28) }));
  const yaxis = axis("", { nticks: 5, domain: [0, 0.92], ...(panel.log ? scaleFor(values) : {}) });
  if (panel.band && values.length) {
    yaxis.range = bandedRange(values, panel.band);
    const y0 = Math.max(panel.band[0] ?? -Infinity, yaxis.range[0]);
    const y1 = Math.min(panel.band[1] ?? Infinity, yaxis.range[1]);
    if (y0 < y1) shapes.push({ ...area, xref: "paper", x0: 0, x1: 1, y0, y1, fillcolor: colour("good", 0.09) });
  }
  for (const [mark, step] of Object.entries(trial.marks)) {
    const line = { color: colour(MARKS[mark].colour), width: 1.5, dash: mark === "onset" ? "dash" : "dot" };
    shapes.push({ type: "line", yref: "paper", y0: 0, y1: 1, x0: step, x1: step, line });
  }
  if (values.every((value) => value >= 0)) yaxis.rangemode = panel.log ? "tozero" : "nonnegative";
  const lines = curves.map(({ steps, values: y }, at) => ({
    x: steps,
    y,
    mode: steps.length < 12 ? "lines+markers" : "lines",
    // Plotly's own simplifying may drop a narrow spike.
    line: { color: colour(lineStyle(at).colour), dash: lineStyle(at).dash, width: steps.length > 300 ? 1.1 : 1.7, simplify: false },
    marker: { size: 5 },
    meta: trials.length > 1 ? `${literal(trials[at].name)}, ` : "",
    hovertemplate: `${trials.length > 1 ? "%{meta}" : ""}step %{x}: %{y:.4~g}<extra></extra>`,
  }));
  const marked = trial.events.filter((event) => event.kind !== "note");
  const onTop = (items) => ({ y: items.map(() => 1), yaxis: "y2" });
  const gaps = { x: broken, ...onTop(broken), mode: "markers", cliponaxis: false, marker: { symbol: "x", size: 8, color: colour("bad") }, hovertemplate: "step %{x}: not finite<extra></extra>" };
  const last = Math.max(...trials.map((each) => each.last_step));
  const first = Math.min(...trials.flatMap((each) => Object.values(each.curves)).map((curve) => curve.steps[0] ?? Infinity), last);
  const slack = (last - first || 1) * 0.02;
  draw(node, [...lines, eventMarkers(marked, onTop(marked), 9), gaps], {
    xaxis: axis("", { range: [first - slack, last + slack], showgrid: false, dtick: last - first < 6 ? 1 : undefined }),
    yaxis,
    yaxis2: { domain: [0.92, 1], anchor: "x", range: [0, 2], visible: false, fixedrange: true },
    margin: { l: 8, r: 8, t: 4, b: 8, pad: 3 },
    shapes,
  });
}

function drawCurves(parent, trials, panels) {
  emptied(parent);
  const charts = panels.map((panel) => chartCard(parent, panel.title, panel.band ? bandText(panel.band) : ""));
  panels.forEach((panel, at) => drawCurve(charts[at], trials, panel));
}

function showCurves(trials) {
  const [trial] = trials;
  const measured = data.panels.filter((panel) => trials.some((each) => panel.signal in each.curves));
  // Other trainers' logs lack some main signals, and the next ones take their places.
  const [main, rest] = [measured.slice(0, 6), measured.slice(6)];
  const named = rest.filter(({ signal }) => /[/@]|^forgetting$/.test(signal)).slice(0, 9);
  const more = rest.filter((panel) => !named.includes(panel));
  drawCurves(byId("curves"), trials, [...main, ...named]);
  if (!main.length) byId("curves").append(element("p", "empty", "No step was recorded."));
  const details = byId("more");
  details.hidden = !more.length;
  details.firstElementChild.textContent = `${more.length} more signal${more.length === 1 ? "" : "s"}`;
  details.ontoggle = () => drawCurves(byId("more-curves"), trials, details.open ? more : []);
  details.ontoggle();
  const entries = eventKinds(trial.events).filter(([kind]) => kind !== "note");
  for (const [mark, step] of Object.entries(trial.marks)) entries.push([`${mark}, step ${step}`, MARKS[mark]]);
  if (trial.discarded.length) entries.push(["steps taken back", { colour: "faint", glyph: "▇" }]);
  if (measured.some((panel) => trials.some((each) => each.curves[panel.signal]?.broken.length))) entries.push(["not finite", { colour: "bad", glyph: "✖" }]);
  if (measured.some((panel) => panel.band)) entries.push(["usual healthy band; good runs leave it too", { colour: "good", glyph: "░" }]);
  legend(byId("curve-legend"), entries);
  if (trials.length > 1) byId("curve-legend").append(element("li", "", `Incidents are those of ${trial.name}.`));
}

function showEvents(trial, all) {
  const { events, events_left_out: leftOut } = trial;
  const button = byId("all-events");
  button.hidden = events.length <= EVENTS_AT_FIRST;
  button.textContent = all ? `Show the first ${EVENTS_AT_FIRST}` : `Show all ${events.length}`;
  button.onclick = () => showEvents(trial, !all);
  const rows = events.slice(0, all ? undefined : EVENTS_AT_FIRST).map(({ step, kind, title, message, would }) => {
    const { colour: tone, glyph } = EVENT_KINDS[kind];
    const action = element("span", "", tinted("span", tone, glyph), " ", would ? `would ${would}` : kind);
    return element("li", "", element("span", "soft", `step ${step}`), action, element("b", "", title), element("span", "", message));
  });
  if (!rows.length) rows.push(element("li", "empty", "None."));
  if (leftOut && (all || button.hidden)) rows.push(element("li", "empty", `${leftOut} lesser ones are left out of this page.`));
  byId("events").replaceChildren(...rows);
}

// A ruined model often writes only line breaks, which would look like no text at all.
function withVisibleBreaks(text) {
  return text.split(/(\n+)/).map((part, at) => (at % 2 ? element("span", "break", `${"↵".repeat(part.length)}\n`) : part));
}

function showSamples({ moments }) {
  byId("samples-part").hidden = !moments.length;
  const row = ([prompt, response, reward]) => {
    const said = element("p", "", element("span", "soft", prompt), ...withVisibleBreaks(response));
    return element("div", "sample", said, element("span", "number soft", reward));
  };
  byId("samples").replaceChildren(...moments.map(({ title, samples }) => element("div", "card", element("h3", "", title), ...samples.map(row))));
}

function showOverlaid(trials) {
  const chip = (trial, at) => {
    const { record } = trial;
    const parts = Object.entries(trial.components).map(([name, value]) => `, ${name} ${short(value)}`).join("");
    const remove = element("button", "", "×");
    remove.ariaLabel = `Remove ${trial.name}`;
    remove.onclick = () => {
      go(trials.filter((other) => other !== trial));
      byId("overlay").focus();
    };
    const { colour: tone, glyph } = lineStyle(at);
    return element("li", "", tinted("span", tone, glyph), " ", element("b", "", trial.name), ` score ${short(record.score)}${parts}, KL ${short(record.kl)} `, remove);
  };
  byId("overlaid").replaceChildren(...(trials.length > 1 ? trials.map(chip) : []));
}

function showTrials(trials, whole) {
  const [trial] = trials;
  for (const label of document.querySelectorAll(".whose")) label.textContent = data.trials.length > 1 ? `of ${trial.name}` : "";
  byId("settled-note").hidden = !trial.settings.some(([key, , settled]) => key === "actor.lr" && settled);
  const { record, returned_step: returned } = trial;
  const notes = [trial.why, ...(record?.changes ?? [])];
  if (data.study && returned !== null && returned < record.steps) notes.push(`returned the model of step ${returned}`);
  const reason = byId("trial-reason");
  reason.textContent = notes.filter(Boolean).join(" · ");
  reason.hidden = !reason.textContent;
  const chip = ([key, sampled, settled]) => element("li", "", `${key} `, element("b", "", sampled), element("span", "moved", settled && ` → ${settled}`));
  byId("trial-settings").replaceChildren(...trial.settings.map(chip));
  showOverlaid(trials);
  showCurves(trials);
  showEvents(trial, whole);
  showSamples(trial);
}
