// The chosen trials' curves on shared axes, and their samples, and the first one's incidents.

const DASHES = ["solid", "dash", "dot", "dashdot"];
const LINE_GLYPHS = ["━━", "╍╍", "┅┅", "╸·"];
// Six colours and four dashes, so that lines differ on paper too.
const lineStyle = (at) => ({ colour: `line-${at % 6}`, dash: DASHES[at % 4], glyph: LINE_GLYPHS[at % 4] });

const markStyle = (mark) => ({ colour: mark === "onset" ? "bad" : "good", glyph: "┆" });

function bandText([low, high]) {
  if (low === null) return `usual below ${high}`;
  return high === null ? `usual above ${low}` : `usual ${low} to ${high}`;
}

// An incident leads to its step's responses, or else to its line in the list.
const linked = (trial, trials = [trial]) => trial.events.map((event) => ({ ...event, trial, link: linkTo(trial.responses?.shown.length ? "responses" : "incidents", trials, event.step) }));

function drawCurve(node, trials, panel) {
  const [trial] = trials;
  const curves = trials.map((each) => each.curves[panel.signal] ?? { steps: [], values: [], broken: [] });
  const [values, broken] = [curves.flatMap((curve) => curve.values), curves.flatMap((curve) => curve.broken)];
  const area = { type: "rect", layer: "below", line: { width: 0 } };
  const shapes = trial.discarded.slice(0, 200).map(([x0, x1]) => ({ ...area, yref: "paper", y0: 0, y1: 1, x0, x1, fillcolor: colour("faint", 0.28) }));
  const yaxis = axis("", { nticks: 5, domain: [0, 0.92], ...(panel.log ? scaleFor(values) : {}) });
  if (panel.band && values.length) {
    // A closed band is kept in view. An open one is not: it would flatten a curve that is far inside.
    const [least, most] = panel.band.includes(null) ? [Math.min(...values), Math.max(...values)] : panel.band;
    const [y0, y1] = [Math.max(panel.band[0] ?? least, least), Math.min(panel.band[1] ?? most, most)];
    if (y0 < y1) shapes.push({ ...area, xref: "paper", x0: 0, x1: 1, y0, y1, fillcolor: colour("good", 0.09) });
  }
  for (const [mark, step] of Object.entries(trial.marks)) {
    const line = { color: colour(markStyle(mark).colour), width: 1.5, dash: mark === "onset" ? "dash" : "dot" };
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
    customdata: panel.signal === "reward" && !touch && !at && trial.responses?.shown.length ? steps.map((step) => linkTo("responses", trials, step)) : [],
    meta: trials.length > 1 ? `${literal(trials[at].name)}, ` : "",
    hovertemplate: `${trials.length > 1 ? "%{meta}" : ""}step %{x}: %{y:.4~g}<extra></extra>`,
  }));
  // The model that was returned need not be the last one.
  trials.forEach(({ marks, record }, at) => {
    if (panel.signal !== "score" || !("returned" in marks)) return;
    const marker = { symbol: "star", size: 12, color: colour(lineStyle(at).colour) };
    lines.push({ x: [marks.returned], y: [record.score], marker, cliponaxis: false, hoverinfo: "text", hovertext: `returned, step ${marks.returned}: ${literal(trials[at].figures)}` });
  });
  const marked = linked(trial, trials).filter(isMarked);
  const onTop = (items) => ({ y: items.map(() => 1), yaxis: "y2" });
  const gaps = { x: broken, ...onTop(broken), mode: "markers", cliponaxis: false, marker: { symbol: "x", size: 8, color: colour("bad") }, hovertemplate: "step %{x}: not finite<extra></extra>" };
  const last = Math.max(...trials.map((each) => each.last_step));
  const first = Math.min(...trials.flatMap((each) => Object.values(each.curves)).map((curve) => curve.steps[0] ?? Infinity), last);
  const slack = (last - first || 1) * 0.02;
  draw(node, [...lines, eventMarkers(marked, onTop(marked)), gaps], {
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
  const entries = eventKinds(trial.events.filter(isMarked));
  for (const [mark, step] of Object.entries(trial.marks)) entries.push([`${mark}, step ${step}`, markStyle(mark)]);
  if (trial.discarded.length) entries.push(["steps taken back", { colour: "faint", glyph: "▇" }]);
  if (measured.some((panel) => trials.some((each) => each.curves[panel.signal]?.broken.length))) entries.push(["not finite", { colour: "bad", glyph: "✖" }]);
  if (measured.some((panel) => panel.band)) entries.push(["usual healthy band; good runs leave it too", { colour: "good", glyph: "░" }]);
  legend(byId("curve-legend"), entries);
  if (trials.length > 1) byId("curve-legend").append(element("li", "", `Incidents are those of ${trial.name}.`));
}

function showEvents(trials) {
  const [trial] = trials;
  const rows = linked(trial, trials).map(({ step, kind, title, message, would, link }) => {
    const { colour: tone, glyph } = EVENT_KINDS[kind];
    const when = element(trial.responses?.shown.length ? "a" : "span", "", `step ${step}`);
    when.href = link;
    const action = element("span", "", tinted("span", tone, glyph), " ", would ? `would ${would}` : kind);
    return element("li", "", when, action, element("b", "", title), element("span", "", message));
  });
  if (!rows.length) rows.push(element("li", "empty", "None."));
  if (trial.events_left_out) rows.push(element("li", "empty", `${trial.events_left_out} lesser ones are left out of this page.`));
  byId("events").replaceChildren(...rows);
}

// A ruined model often writes only line breaks, which would look like no text at all.
const responseText = (text) => element("p", "", ...text.split(/(\n+)/).map((part, at) => (at % 2 ? element("span", "soft", `${"↵".repeat(part.length)}\n`) : part)));

// A card for each prompt: the first trial's responses over time, and each other trial's last.
function showSamples(trials) {
  const cards = new Map();
  for (const trial of trials) {
    for (const [title, samples] of Object.entries(trial.moments).slice(trial === trials[0] ? 0 : -1)) {
      samples.forEach(({ prompt, response, reward }, row) => {
        const key = `${row} ${prompt}`;
        if (!cards.has(key)) cards.set(key, element("div", "card sample", element("p", "soft", prompt)));
        const label = `${trials.length > 1 ? `${trial.name} ` : ""}${title}, ${rewardText(reward)}`;
        cards.get(key).append(element("div", "", element("b", "note", label), responseText(response)));
      });
    }
  }
  byId("samples-part").hidden = !cards.size;
  byId("samples").replaceChildren(...cards.values());
}

function overlaidChip(trial, at) {
  const remove = element("button", "", "×");
  remove.ariaLabel = `Remove ${trial.name}`;
  remove.onclick = () => {
    choose(without(trial));
    byId("overlay").focus();
  };
  const { colour: tone, glyph } = lineStyle(at);
  return element("li", "", tinted("span", tone, glyph), " ", element("b", "", trial.name), ` ${trial.figures} `, remove);
}

function showTrials(trials) {
  const [trial] = trials;
  if (byId("picker")) [byId("picker").value, byId("overlay").value] = [trial.key, ""];
  for (const label of document.querySelectorAll(".whose")) label.textContent = data.trials.length > 1 ? `of ${trial.name}` : "";
  byId("trial-reason").textContent = trial.why;
  const chip = ([key, [value, ...moves]]) => element("li", "", `${key} `, element("b", "", value), element("span", "moved", ["", ...moves].join(", ")));
  byId("trial-settings").replaceChildren(...Object.entries(trial.settings).map(chip));
  byId("overlaid").replaceChildren(...(trials.length > 1 ? trials.map(overlaidChip) : []));
  showCurves(trials);
  showEvents(trials);
  showSamples(trials);
}
