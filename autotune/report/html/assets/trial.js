// One trial up close: its curves, its incidents and its samples.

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

function drawCurve(node, trial, panel) {
  const { steps, values, broken } = trial.curves[panel.signal];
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
  const line = {
    x: steps,
    y: values,
    mode: steps.length < 12 ? "lines+markers" : "lines",
    // Plotly's own simplifying may drop a narrow spike.
    line: { color: colour("accent"), width: steps.length > 300 ? 1.1 : 1.7, simplify: false },
    marker: { size: 5 },
    hovertemplate: "step %{x}: %{y:.4~g}<extra></extra>",
  };
  const marked = trial.events.filter((event) => event.kind !== "note");
  const onTop = (items) => ({ y: items.map(() => 1), yaxis: "y2" });
  const gaps = { x: broken, ...onTop(broken), mode: "markers", cliponaxis: false, marker: { symbol: "x", size: 8, color: colour("bad") }, hovertemplate: "step %{x}: not finite<extra></extra>" };
  const first = Math.min(...Object.values(trial.curves).map((curve) => curve.steps[0] ?? Infinity), trial.last_step);
  const slack = (trial.last_step - first || 1) * 0.02;
  draw(node, [line, eventMarkers(marked, onTop(marked), 9), gaps], {
    xaxis: axis("", { range: [first - slack, trial.last_step + slack], showgrid: false, dtick: trial.last_step - first < 6 ? 1 : undefined }),
    yaxis,
    yaxis2: { domain: [0.92, 1], anchor: "x", range: [0, 2], visible: false, fixedrange: true },
    margin: { l: 8, r: 8, t: 4, b: 8, pad: 3 },
    shapes,
  });
}

function drawCurves(parent, trial, panels) {
  emptied(parent);
  const charts = panels.map((panel) => chartCard(parent, panel.title, panel.band ? bandText(panel.band) : ""));
  panels.forEach((panel, at) => drawCurve(charts[at], trial, panel));
}

function showCurves(trial) {
  const measured = data.panels.filter((panel) => panel.signal in trial.curves);
  // Other trainers' logs lack some main signals, and the next ones take their places.
  const [main, more] = [measured.slice(0, 6), measured.slice(6)];
  drawCurves(byId("curves"), trial, main);
  if (!main.length) byId("curves").append(element("p", "empty", "No step was recorded."));
  const details = byId("more");
  details.hidden = !more.length;
  details.firstElementChild.textContent = `${more.length} more signal${more.length === 1 ? "" : "s"}`;
  details.ontoggle = () => drawCurves(byId("more-curves"), trial, details.open ? more : []);
  details.ontoggle();
  const entries = eventKinds(trial.events).filter(([kind]) => kind !== "note");
  for (const [mark, step] of Object.entries(trial.marks)) entries.push([`${mark}, step ${step}`, MARKS[mark]]);
  if (trial.discarded.length) entries.push(["steps taken back", { colour: "faint", glyph: "▇" }]);
  if (measured.some((panel) => trial.curves[panel.signal].broken.length)) entries.push(["not finite", { colour: "bad", glyph: "✖" }]);
  if (measured.some((panel) => panel.band)) entries.push(["usual healthy band; good runs leave it too", { colour: "good", glyph: "░" }]);
  legend(byId("curve-legend"), entries);
}

function showEvents({ events, events_left_out: leftOut }) {
  const rows = events.map(({ step, kind, rule, message, would }) => {
    const { colour: tone, glyph } = EVENT_KINDS[kind];
    const action = element("span", "", tinted("span", tone, glyph), " ", would ? `would ${would}` : kind);
    return element("li", "", element("span", "soft", `step ${step}`), action, element("code", "", rule), element("span", "", message));
  });
  if (!rows.length) rows.push(element("li", "empty", "None."));
  if (leftOut) rows.push(element("li", "empty", `${leftOut} lesser ones are left out of this page.`));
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

function showTrial(trial) {
  const { record, returned_step: returned } = trial;
  const notes = data.study ? [record.reason, ...record.changes] : [];
  if (data.study && returned !== null && returned < record.steps) notes.push(`returned the model of step ${returned}`);
  const reason = byId("trial-reason");
  reason.textContent = notes.filter(Boolean).join(" · ");
  reason.hidden = !reason.textContent;
  const chip = ([key, sampled, settled]) => element("li", "", `${key} `, element("b", "", sampled), element("span", "moved", settled && ` → ${settled}`));
  byId("trial-settings").replaceChildren(...trial.settings.map(chip));
  showCurves(trial);
  showEvents(trial);
  showSamples(trial);
}
