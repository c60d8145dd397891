// What the views share. Strings only ever become text nodes, so a model's markup stays text.

export function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export function query(values) {
  return new URLSearchParams(Object.entries(values).filter(([, x]) => x != null && x !== ""));
}

export const address = (view, values) => `#/${view}?${query(values)}`;

export async function api(route, values = {}) {
  const response = await fetch(`api/${route}?${query(values)}`);
  const body = await response.json();
  if (!response.ok) throw new Error(body.message);
  return body;
}

export function number(value) {
  if (value == null) return "–";
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  return Math.abs(value) < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

export const card = (title, ...children) => el("section", { class: "card" }, el("h2", {}, title), ...children);
export const note = (text) => text && el("p", { class: "note" }, text);

export function tile(label, value, href, isTrouble) {
  const shown = typeof value === "string" ? value : value && typeof value === "object" ? JSON.stringify(value) : number(value);
  return el(href ? "a" : "div", { class: `card ${isTrouble ? "trouble" : ""}`, href }, el("b", {}, shown), label);
}

export const COLOURS = ["#5470e6", "#e8833a", "#2aa889", "#c65ac2", "#b8a021", "#8c8f99"];

// Plotly reads some tags in its labels.
export const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

// The node's `draw` is called once it is in the page, and so has a size.
export function chart(title, traces, onClick) {
  const node = el("div", { class: "chart" });
  node.draw = () => {
    const style = getComputedStyle(document.documentElement);
    const [text, line, back] = ["--faint", "--line", "--card"].map((x) => style.getPropertyValue(x));
    const axis = { gridcolor: line, zeroline: false, automargin: true, fixedrange: true, nticks: 6 };
    const layout = {
      margin: { l: 8, r: 8, t: 6, b: 8 },
      font: { color: text, size: 11, family: "system-ui, sans-serif" },
      paper_bgcolor: back, plot_bgcolor: back, bargap: 0.12,
      xaxis: { ...axis, showgrid: false }, yaxis: { ...axis, rangemode: "tozero", exponentformat: "e" },
      showlegend: false, hovermode: "x",
    };
    Plotly.newPlot(node, traces, layout, { displayModeBar: false, responsive: true });
    if (onClick) node.on("plotly_click", ({ points, event }) => onClick(nearest(node, points, event)));
  };
  return card(title, node);
}

function nearest(node, points, event) {
  const y = event.clientY - node.getBoundingClientRect().top;
  const distance = (point) => Math.abs(point.yaxis.l2p(point.y) + point.yaxis._offset - y);
  return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
}
