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

function trialHover(trial) {
  const settings = Object.entries(trial.settings).slice(0, 12).map(([key, [value]]) => literal(`${key} ${value}`));
  return [`<b>${literal(trial.name)}: ${trial.best ? "best" : trial.outcome}</b>`, literal(trial.figures), ...settings].join("<br>");
}

function trialMarkers(trials, x, size = 9) {
  const placed = trials.filter((trial) => x(trial) !== null);
  if (placed.length > 60) size -= 2;
  return Object.entries(TRIAL_KINDS).flatMap(([kind, style]) => {
    const these = placed.filter((trial) => kindOf(trial) === kind);
    if (!these.length) return [];
    return {
      x: these.map(x),
      y: these.map(merit),
      customdata: these.map((trial) => linkTo("trial", [trial])),
      hovertext: these.map(trialHover),
      mode: "markers",
      cliponaxis: false,
      marker: {
        size: kind === "best" ? size + 7 : size,
        symbol: style.symbol,
        color: colour(style.colour),
        line: { width: kind === "pruned" ? 1.5 : 0.7, color: colour("card") },
      },
      hoverinfo: "text",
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

const scoreAxis = () => axis(`validation ${literal(data.study.objective)}`);

function drawScoreAgainstKl(trials) {
  const { front, kl_budget: budget } = data.study;
  const onFront = front.map((number) => trials.find((trial) => trial.record.number === number));
  const line = { color: colour("calm", 0.6), width: 1.5 };
  const frontier = { x: onFront.map((trial) => trial.record.kl), y: onFront.map(merit), mode: "lines", line, hoverinfo: "skip" };
  const kls = trials.map((trial) => trial.record.kl).filter((kl) => kl !== null);
  const shapes = startLine(trials);
  if (budget !== null) {
    const label = { text: `KL budget ${short(budget)}`, textposition: "end", textangle: 0, xanchor: "right", yanchor: "top", font: { size: 11, color: colour("caution") } };
    const dashes = { color: colour("caution"), width: 1, dash: "dash" };
    shapes.push({ type: "line", yref: "paper", y0: 0, y1: 1, x0: budget, x1: budget, line: dashes, label });
  }
  const xaxis = axis("reference KL, nats per token", scaleFor(kls.concat(budget ?? [])));
  draw(byId("score-kl"), [frontier, ...trialMarkers(trials, (trial) => trial.record.kl)], { xaxis, yaxis: scoreAxis(), shapes });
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
    yaxis: scoreAxis(),
    shapes: startLine(trials),
  });
}

// Many trials as one trace, because a trace each is slow in a large study.
function bundle(trials, pointsOf, line) {
  const trace = { x: [], y: [], customdata: [], hovertext: [], mode: "lines", line, hoverinfo: "text" };
  for (const trial of trials) {
    const [hover, link] = [trialHover(trial), linkTo("trial", [trial])];
    for (const [x, y] of [...pointsOf(trial), [null, null]]) {
      trace.x.push(x);
      trace.y.push(y);
      trace.customdata.push(link);
      trace.hovertext.push(hover);
    }
  }
  return trace;
}

// Plotly can hover over and click only a line's points, so more are put along it.
function along(points) {
  const parts = Math.ceil(Math.max(200 / points.length, 8));
  return points.flatMap(([x, y], at) => {
    const [toX, toY = null] = points[at + 1] ?? [];
    if (y === null || toY === null) return [[x, y]];
    return Array.from({ length: parts }, (_, part) => [x + ((toX - x) * part) / parts, y + ((toY - y) * part) / parts]);
  });
}

function drawLearning(trials) {
  const pointsOf = ({ curves: { score } }) => along(score?.steps.map((step, at) => [step, score.values[at]]) ?? []);
  const alpha = data.trials.length > 40 ? 0.35 : 0.8;
  const traces = Object.entries(TRIAL_KINDS).map(([kind, style]) => {
    const line = { color: colour(style.colour, kind === "best" ? 1 : alpha), width: kind === "best" ? 3 : 1.3, dash: kind === "baseline" ? "4px,3px" : "solid" };
    return bundle(data.trials.filter((trial) => kindOf(trial) === kind), pointsOf, line);
  });
  const returned = byScore() ? trialMarkers(trials, ({ marks }) => marks.returned ?? null) : [];
  draw(byId("learning"), [...traces, ...returned], { xaxis: axis("step"), yaxis: axis("validation score") });
}

function drawSlices(trials) {
  const parent = emptied(byId("slices"));
  const charts = data.study.axes.map(({ key }) => chartCard(parent, key));
  data.study.axes.forEach(({ ticks, places }, at) => {
    const labels = { tickvals: ticks.map(([place]) => place), ticktext: ticks.map(([, label]) => literal(label)) };
    draw(charts[at], trialMarkers(trials, (trial) => places[trial.index], 8), {
      xaxis: axis("", { ...labels, range: [-0.1, 1.1] }),
      yaxis: axis(""),
    });
  });
}

// Drawn with plain lines: Plotly's own parallel coordinates need WebGL.
function drawParallel(trials) {
  const scores = trials.map(merit);
  const [low, high] = [Math.min(...scores), Math.max(...scores)];
  const height = (trial) => (high > low ? (merit(trial) - low) / (high - low) : 1);
  const axes = [...data.study.axes, { key: data.study.objective, ticks: [[0, short(low)], [1, short(high)]] }];
  const pointsOf = (trial) => along(axes.map(({ places }, at) => [at, places ? places[trial.index] : height(trial)]));
  const placed = trials.filter((trial) => trial.best || pointsOf(trial).every(([, y]) => y !== null));
  const sound = placed.filter((trial) => !["best", "unhealthy"].includes(kindOf(trial)));
  const thinned = trials.length > 40 ? 0.5 : 1;
  const traces = [0, 1, 2, 3].map((level) => {
    const these = sound.filter((trial) => Math.min(Math.floor(4 * height(trial)), 3) === level);
    return bundle(these, pointsOf, { color: colour("calm", (0.25 + 0.25 * level) * thinned), width: 1.4 });
  });
  for (const [kind, line] of [["unhealthy", { color: colour("bad", 0.6 * thinned), width: 1.2 }], ["best", { color: colour("accent"), width: 3 }]]) {
    traces.push(bundle(placed.filter((trial) => kindOf(trial) === kind), pointsOf, line));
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
  const reach = Math.max(...trials.map((trial) => trial.last_step)) / 70;
  // A line gives way to its incidents, or its points would take their clicks.
  const clear = (trial) => ([x, y]) => [x, trial.events.some((event) => isMarked(event) && Math.abs(event.step - x) < reach) ? null : y];
  const whole = bundle(trials, (trial) => along([[0, row(trial)], [trial.last_step, row(trial)]]).map(clear(trial)), { color: colour("line"), width });
  const events = trials.flatMap((trial) => linked(trial)).filter(isMarked);
  const node = byId("timeline");
  node.style.height = `${Math.min(Math.max(trials.length * 26 + 60, 200), 440)}px`;
  legend(byId("timeline-legend"), eventKinds(events));
  draw(node, [whole, eventMarkers(events, { y: events.map(({ trial }) => row(trial)) }, trials.length > 40 ? 6 : 10)], {
    xaxis: axis("step", { showgrid: false }),
    yaxis: axis("trial", { range: [row(trials.at(-1)) + 0.7, -0.7], showgrid: false, dtick: trials.length <= 24 ? 1 : undefined }),
  });
}

function drawStudy() {
  const scored = data.trials.filter((trial) => merit(trial) !== null);
  if (byId("timeline")) drawTimeline();
  if (!byId("search")) return;
  const present = Object.entries(TRIAL_KINDS).filter(([kind]) => scored.some((trial) => kindOf(trial) === kind));
  legend(byId("trial-legend"), present.reverse());
  drawScoreAgainstKl(scored);
  drawProgress(scored);
  drawLearning(scored);
  if (byId("slices")) drawSlices(scored);
  if (byId("parallel")) drawParallel(scored);
}
