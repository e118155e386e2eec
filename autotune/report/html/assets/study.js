// The charts that compare a study's trials.

// Later kinds are drawn on top.
const TRIAL_KINDS = {
  pruned: { colour: "faint", symbol: "circle-open", glyph: "○" },
  healthy: { colour: "calm", symbol: "circle", glyph: "●" },
  baseline: { colour: "soft", symbol: "diamond", glyph: "◆" },
  "over budget": { colour: "caution", symbol: "circle", glyph: "●" },
  unhealthy: { colour: "bad", symbol: "x", glyph: "✖" },
  best: { colour: "accent", symbol: "star", glyph: "★" },
};

function kindOf({ best, outcome, record }) {
  if (best) return "best";
  if (record.healthy === false || outcome === "failed") return "unhealthy";
  if (outcome === "healthy" && record.baseline) return "baseline";
  return outcome in TRIAL_KINDS ? outcome : "pruned";
}

// The charts show what ranks the trials.
const byScore = () => data.study.objective === "score";
const merit = ({ record }) => (byScore() ? record.score : record.objective);

const trialName = ({ record }) => `trial ${record.number}${record.baseline ? ` (${literal(record.baseline)})` : ""}`;

function trialHover(trial) {
  const figures = `${literal(data.study.objective)} ${short(merit(trial))}, KL ${short(trial.record.kl)}`;
  const settings = trial.settings.slice(0, 12).map(([key, value]) => literal(`${key} ${value}`));
  return [`<b>${trialName(trial)}: ${trial.best ? "best" : trial.outcome}</b>`, figures, ...settings].join("<br>");
}

function trialMarkers(trials, x, size = 9) {
  const shown = trials.filter((trial) => x(trial) !== null);
  if (shown.length > 60) size -= 2;
  return Object.entries(TRIAL_KINDS).flatMap(([kind, style]) => {
    const these = shown.filter((trial) => kindOf(trial) === kind);
    if (!these.length) return [];
    return {
      x: these.map(x),
      y: these.map(merit),
      customdata: these.map((trial) => trial.index),
      hovertext: these.map(trialHover),
      mode: "markers",
      cliponaxis: false,
      marker: {
        size: kind === "best" ? size + 7 : size,
        symbol: style.symbol,
        color: colour(style.colour),
        line: { width: kind === "pruned" ? 1.5 : 0.7, color: colour("card") },
      },
      ...HOVER,
    };
  });
}

// The starting model's validation score, as a line across the chart.
function startLine(trials) {
  const curve = trials.map((trial) => trial.curves.score).find((each) => each?.steps[0] === 0);
  if (!curve || !byScore()) return [];
  const label = { text: "starting model", textposition: "end", yanchor: "bottom", font: { size: 11 } };
  const [y] = curve.values;
  const line = { color: colour("faint"), width: 1, dash: "dot" };
  return [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line, label, layer: "below" }];
}

function scoreAxis(trials, title = `validation ${literal(data.study.objective)}`) {
  const values = [...trials.map(merit), ...startLine(trials).map((line) => line.y0)];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = (high - low || 1) * 0.07;
  return axis(title, { range: [low - margin, high + margin] });
}

function drawScoreAgainstKl(trials) {
  const { front, kl_budget: budget } = data.study;
  const onFront = front.map((number) => trials.find((trial) => trial.record.number === number));
  const line = { color: colour("calm", 0.6), width: 1.5 };
  const frontier = { x: onFront.map((trial) => trial.record.kl), y: onFront.map(merit), mode: "lines", line, hoverinfo: "skip" };
  const kls = trials.map((trial) => trial.record.kl).filter((kl) => kl !== null);
  const shapes = startLine(trials);
  const traces = [frontier, ...trialMarkers(trials, (trial) => trial.record.kl)];
  if (budget !== null) {
    const label = { text: `KL budget ${short(budget)}`, textposition: "middle", textangle: -90, xanchor: "right", yanchor: "middle", font: { size: 11, color: colour("caution") } };
    const dashes = { color: colour("caution"), width: 1, dash: "dash" };
    shapes.push({ type: "line", yref: "paper", y0: 0, y1: 1, x0: budget, x1: budget, line: dashes, label });
    // An unseen point keeps the budget inside the axis.
    traces.push({ x: [budget], y: [merit(trials[0])], opacity: 0, hoverinfo: "skip" });
  }
  const xaxis = axis("reference KL, nats per token", scaleFor(budget === null ? kls : [...kls, budget]));
  draw(byId("score-kl"), traces, { xaxis, yaxis: scoreAxis(trials), shapes });
}

function drawProgress(trials) {
  const spent = new Map();
  const line = { x: [], y: [] };
  let steps = 0;
  let best = -Infinity;
  for (const trial of data.trials) {
    steps += trial.record.steps || trial.last_step;
    spent.set(trial, steps);
    if (trial.outcome === "healthy") best = Math.max(best, merit(trial) ?? best);
    if (best > -Infinity) {
      line.x.push(steps);
      line.y.push(best);
    }
  }
  const stairs = { ...line, mode: "lines", line: { shape: "hv", color: colour("accent"), width: 2 }, hoverinfo: "skip" };
  draw(byId("progress"), [stairs, ...trialMarkers(trials, (trial) => spent.get(trial))], {
    xaxis: axis("trainer steps, in trial order", { rangemode: "tozero" }),
    yaxis: scoreAxis(trials),
    shapes: startLine(trials),
  });
}

// Many trials as one trace, because a trace each is slow in a large study.
function bundle(trials, pointsOf, line) {
  const trace = { x: [], y: [], customdata: [], hovertext: [], mode: "lines", line, ...HOVER };
  for (const trial of trials) {
    const hover = trialHover(trial);
    for (const [x, y] of [...pointsOf(trial), [null, null]]) {
      trace.x.push(x);
      trace.y.push(y);
      trace.customdata.push(trial.index);
      trace.hovertext.push(hover);
    }
  }
  return trace;
}

function drawLearning() {
  const pointsOf = ({ curves: { score } }) => score?.steps.map((step, at) => [step, score.values[at]]) ?? [];
  const alpha = data.trials.length > 40 ? 0.35 : 0.8;
  const traces = Object.entries(TRIAL_KINDS).map(([kind, style]) => {
    const line = { color: colour(style.colour, kind === "best" ? 1 : alpha), width: kind === "best" ? 3 : 1.3, dash: kind === "baseline" ? "4px,3px" : "solid" };
    return bundle(data.trials.filter((trial) => kindOf(trial) === kind), pointsOf, line);
  });
  draw(byId("learning"), traces, { xaxis: axis("step"), yaxis: axis("validation score") });
}

function drawImportance() {
  const rows = data.study.importance;
  const bars = {
    type: "bar",
    orientation: "h",
    x: rows.map(([, share]) => share),
    y: rows.map((_, at) => at),
    width: Math.min(0.6, rows.length / 10),
    text: rows.map(([, share]) => `${Math.round(100 * share)}%`),
    textposition: "outside",
    cliponaxis: false,
    marker: { color: colour("calm"), line: { width: 0 } },
    hoverinfo: "skip",
  };
  const names = { tickvals: bars.y, ticktext: rows.map(([key]) => literal(key)), tickfont: { color: colour("ink"), size: 12.5 } };
  draw(byId("importance"), [bars], {
    xaxis: { visible: false, range: [0, rows[0][1] * 1.18], fixedrange: true },
    yaxis: axis("", { ...names, range: [rows.length - 0.5, -0.5], showgrid: false, fixedrange: true }),
  });
}

function drawSlices(trials) {
  const parent = emptied(byId("slices"));
  parent.classList.toggle("fours", [4, 7, 8].includes(data.study.axes.length));
  const charts = data.study.axes.map(({ key }) => chartCard(parent, key));
  data.study.axes.forEach(({ ticks, places, note }, at) => {
    if (note) charts[at].after(element("figcaption", "", note));
    const labels = { tickvals: ticks.map(([place]) => place), ticktext: ticks.map(([, label]) => literal(label)) };
    draw(charts[at], trialMarkers(trials, (trial) => places[trial.index], 8), {
      xaxis: axis("", { ...labels, range: [-0.1, 1.1] }),
      yaxis: scoreAxis(trials, ""),
    });
  });
}

// Drawn with plain lines: Plotly's own parallel coordinates need WebGL.
function drawParallel(trials) {
  const scores = trials.map(merit);
  const [low, high] = [Math.min(...scores), Math.max(...scores)];
  const height = (trial) => (high > low ? (merit(trial) - low) / (high - low) : 1);
  const axes = [...data.study.axes, { key: data.study.objective, ticks: [[0, short(low)], [1, short(high)]] }];
  const pointsOf = (trial) => axes.map(({ places }, at) => [at, places ? places[trial.index] : height(trial)]);
  const shown = trials.filter((trial) => trial.best || pointsOf(trial).every(([, y]) => y !== null));
  const sound = shown.filter((trial) => !["best", "unhealthy"].includes(kindOf(trial)));
  const thinned = trials.length > 40 ? 0.5 : 1;
  const traces = [0, 1, 2, 3].map((level) => {
    const these = sound.filter((trial) => Math.min(Math.floor(4 * height(trial)), 3) === level);
    return bundle(these, pointsOf, { color: colour("calm", (0.25 + 0.25 * level) * thinned), width: 1.4 });
  });
  for (const [kind, line] of [["unhealthy", { color: colour("bad", 0.6 * thinned), width: 1.2 }], ["best", { color: colour("accent"), width: 3 }]]) {
    traces.push(bundle(shown.filter((trial) => kindOf(trial) === kind), pointsOf, line));
  }
  const label = { showarrow: false, xanchor: "right", xshift: -3, bgcolor: colour("card", 0.8), font: { size: 11 } };
  const node = byId("parallel");
  node.style.minWidth = `${axes.length * 115}px`;
  draw(node, traces, {
    xaxis: axis("", {
      tickvals: axes.map((_, at) => at),
      ticktext: axes.map(({ key }) => literal(key)),
      tickfont: { color: colour("ink"), size: 12 },
      range: [-0.45, axes.length - 0.75],
      gridcolor: colour("faint"),
      fixedrange: true,
    }),
    yaxis: { visible: false, range: [-0.08, 1.08], fixedrange: true },
    annotations: axes.flatMap(({ ticks }, x) => ticks.map(([y, text]) => ({ x, y, text: literal(text), ...label }))),
  });
}

function drawTimeline() {
  const { trials } = data;
  const width = Math.max(1, Math.min(7, 240 / trials.length));
  const row = (trial) => trial.record.number;
  const whole = bundle(trials, (trial) => [[0, row(trial)], [trial.last_step, row(trial)]], { color: colour("line"), width });
  const takenBack = (trial) => trial.discarded.flatMap(([from, to]) => [[from, row(trial)], [to, row(trial)], [null, null]]);
  const events = trials.flatMap((trial) => trial.events.map((event) => ({ ...event, trial })));
  // Notes go first, so that actions at the same step are drawn over them.
  events.sort((one, other) => (other.kind === "note") - (one.kind === "note"));
  const position = { y: events.map(({ trial }) => row(trial)), customdata: events.map(({ trial }) => trial.index) };
  const node = byId("timeline");
  node.style.height = `${Math.min(Math.max(trials.length * 26 + 60, 200), 440)}px`;
  legend(byId("timeline-legend"), eventKinds(events));
  const traces = [whole, bundle(trials, takenBack, { color: colour("faint"), width })].map((trace) => ({ ...trace, hoverinfo: "skip" }));
  draw(node, [...traces, eventMarkers(events, position, trials.length > 40 ? 6 : 10)], {
    xaxis: axis("step", { showgrid: false }),
    yaxis: axis("trial", { range: [row(trials.at(-1)) + 0.7, -0.7], showgrid: false, dtick: trials.length <= 24 ? 1 : undefined }),
  });
}

function drawStudy() {
  const scored = data.trials.filter((trial) => merit(trial) !== null);
  if (byId("score-kl")?.closest("details").open) {
    const present = Object.entries(TRIAL_KINDS).filter(([kind]) => scored.some((trial) => kindOf(trial) === kind));
    legend(byId("trial-legend"), present.reverse());
    drawScoreAgainstKl(scored);
    drawProgress(scored);
    drawLearning();
    if (byId("importance")) drawImportance();
    if (byId("slices")) drawSlices(scored);
    if (byId("parallel")) drawParallel(scored);
  }
  if (byId("timeline")?.closest("details").open) drawTimeline();
}
