// What every chart shares: the data, the theme's colours, and ways to show text as text.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

const EVENT_KINDS = {
  stop: { colour: "bad", symbol: "square", glyph: "■" },
  rollback: { colour: "bad", symbol: "triangle-left", glyph: "◀" },
  undo: { colour: "caution", symbol: "triangle-down", glyph: "▼" },
  adjust: { colour: "soft", symbol: "diamond", glyph: "◆" },
  alarm: { colour: "bad", symbol: "circle", glyph: "●" },
  warning: { colour: "caution", symbol: "circle", glyph: "●" },
  note: { colour: "faint", glyph: "○" },
};

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function tinted(tag, name, text) {
  const node = element(tag, "", text);
  node.style.color = `var(--${name})`;
  return node;
}

// Plotly cannot read CSS variables, so each is resolved for the theme in force.
const palette = new Map();
function colour(name, alpha = 1) {
  if (!palette.has(name)) {
    const probe = document.body.appendChild(tinted("i", name, ""));
    palette.set(name, getComputedStyle(probe).color.match(/[\d.]+/g).slice(0, 3).join(","));
    probe.remove();
  }
  return `rgba(${palette.get(name)},${alpha})`;
}

// Plotly reads a little HTML in its labels, links included.
const literal = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const wrapped = (text) => (text.match(/\S.{0,46}(?=\s|$)|\S{47}/g) ?? []).map(literal).join("<br>");
const short = (number) => (number === null ? "–" : String(Number(number.toPrecision(3))));

function axis(title, extra = {}) {
  return {
    title: title ? { text: title, standoff: 8, font: { size: 12 } } : undefined,
    gridcolor: colour("line", 0.7),
    zeroline: false,
    automargin: true,
    exponentformat: "e",
    minexponent: 3,
    nticks: 6,
    ...extra,
  };
}

// A log scale, where the values allow one and span enough to need it.
function scaleFor(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  if (!(low > 0 && high / low > 20)) return { type: "linear" };
  return { type: "log", tickformat: low < 0.001 ? "~e" : "~g", dtick: high / low < 300 ? "D2" : Math.ceil(Math.log10(high / low) / 5) };
}

const touch = matchMedia("(pointer: coarse)").matches;

// A point leads to the address in its `customdata`.
function draw(node, traces, layout) {
  const base = {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11.5, color: colour("soft") },
    margin: { l: 8, r: 12, t: 10, b: 8, pad: 3 },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("faint"), align: "left", font: { color: colour("ink") } },
    // On a phone, a drag has to scroll the page.
    dragmode: touch ? false : "zoom",
  };
  Plotly.newPlot(node, traces, { ...base, ...layout }, { displayModeBar: false, responsive: true, showTips: false });
  node.on("plotly_click", ({ points: [{ customdata }] }) => customdata && go(customdata));
}

function chartCard(parent, title, aside = "") {
  const chart = element("div", "chart");
  parent.append(element("figure", "card", element("h3", "", element("span", "", aside), title), chart));
  return chart;
}

function emptied(parent) {
  parent.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  parent.replaceChildren();
  return parent;
}

function legend(node, entries) {
  node.replaceChildren(...entries.map(([label, kind]) => element("li", "", tinted("i", kind.colour, kind.glyph), label)));
}

const isMarked = (event) => event.kind !== "note";
const eventKinds = (events) => Object.entries(EVENT_KINDS).filter(([kind]) => events.some((event) => event.kind === kind));

function eventMarkers(events, position, size = 9) {
  return {
    x: events.map((event) => event.step),
    mode: "markers",
    cliponaxis: false,
    marker: {
      size: events.map((event) => (event.kind === "adjust" ? size * 0.65 : size)),
      symbol: events.map((event) => EVENT_KINDS[event.kind].symbol),
      color: events.map((event) => colour(EVENT_KINDS[event.kind].colour)),
      opacity: 1,
      line: { width: 0 },
    },
    hovertext: events.map((event) => `<b>step ${event.step}: ${literal(event.title)}, ${event.kind}</b><br>${wrapped(event.message)}`),
    hoverinfo: "text",
    customdata: events.map((event) => event.link),
    ...position,
  };
}
