// A chart. Plotly draws it and zooms it. Pointing is ours, since it must name the very step.
//
// Its content is { traces, onOpen, onZoom }. A trace has a name, x and y, and perhaps a
// colour, `dashes`, `isStacked`, or the `width` and `labels` of bars. If some traces are `preferred`,
// only their points can be opened.
import { el, keyOf, patchChildren } from "./dom.js";
import { isolated, number } from "./parts.js";

const REACH = 4; // pixels
const FEW = 40; // points, which get markers
const isDrawn = (y) => y != null && Number.isFinite(+y);

function plotted({ x, y, colour, dashes, width, isStacked }) {
  if (width) return [{ type: "bar", x, y, width: width * 0.9, marker: { color: colour } }];
  const line = { color: colour, dash: dashes?.map((length) => `${length}px`).join(), width: isStacked ? 0 : 1.6, simplify: false };
  const drawn = y.map((value) => (isDrawn(value) ? value : null));
  if (isStacked) return [{ x, y: drawn, line, mode: "lines", stackgroup: "all", fillcolor: colour }];
  // A point between two breaks has no line, so it needs a marker.
  const marked = x.map((_, k) => k).filter((k) => x.length < FEW || (drawn[k - 1] == null && drawn[k + 1] == null));
  const markers = { x: marked.map((k) => x[k]), y: marked.map((k) => drawn[k]), mode: "markers", marker: { size: 5, color: colour } };
  return [{ x, y: drawn, line, mode: "lines" }, markers];
}

// Many steps share a pixel. A spike among them is meant by a pointer anywhere along it.
function nearest(points, [x, y]) {
  const least = points.reduce((most, point) => Math.min(most, Math.abs(point.left - x)), Infinity);
  const near = points.filter((point) => Math.abs(point.left - x) <= least + REACH);
  const meant = [...new Set(near.map((point) => point.trace))].flatMap((trace) => {
    const own = near.filter((point) => point.trace === trace);
    const level = own.map((point) => point.top).sort((a, b) => a - b)[own.length >> 1];
    const spikes = own.filter((point) => (point.top - level) * Math.sign(y - level) > Math.max(Math.abs(y - level) - REACH, REACH));
    return spikes.length ? spikes.map((point) => [point, 0.1]) : own.map((point) => [point, 1]);
  });
  const distance = ([point, weight]) => Math.hypot(point.left - x, (point.top - y) * weight);
  return meant.reduce((best, each) => (distance(each) < distance(best) ? each : best), meant[0])?.[0];
}

class Chart extends HTMLElement {
  #plot = el("div", { class: "plot" });
  #dot = el("div", { class: "dot", hidden: true });
  #readout = el("div", { class: "readout faint", "aria-live": "polite" });
  #drawn = null; // what Plotly was last given
  #current = null;
  #isInSight = false;
  #watchers = [
    new IntersectionObserver((entries) => ((this.#isInSight = entries.at(-1).isIntersecting), this.draw(this.content)), { rootMargin: "200px" }),
    new ResizeObserver(() => this.draw(this.content)),
  ];

  connectedCallback() {
    this.replaceChildren(this.#plot, this.#dot, this.#readout);
    for (const watcher of this.#watchers) watcher.observe(this);
    this.addEventListener("pointermove", (event) => this.#pointAt(event));
    this.addEventListener("pointerdown", (event) => this.#pointAt(event));
    this.#plot.addEventListener("click", () => this.#open());
    this.addEventListener("keydown", (event) => this.#onKey(event));
  }

  disconnectedCallback() {
    for (const watcher of this.#watchers) watcher.disconnect();
    Plotly.purge(this.#plot);
  }

  // A run has dozens of charts, so only those in sight are drawn.
  draw(content) {
    this.content = content;
    if (!this.#isInSight) return;
    const style = getComputedStyle(this);
    const [text, grid, back] = ["--faint", "--line", "--card"].map((name) => style.getPropertyValue(name));
    const axis = { gridcolor: grid, zeroline: false, automargin: true, nticks: 6 };
    const { traces, onZoom } = content;
    const steps = traces.flatMap((trace) => (trace.width ? [] : [trace.x[0], trace.x.at(-1)])).filter(isDrawn);
    const isShort = steps.length > 0 && Math.max(...steps) - Math.min(...steps) < 6;
    const layout = {
      width: this.#plot.clientWidth, height: this.#plot.clientHeight, margin: { l: 8, r: 12, t: 6, b: 8 },
      font: { color: text, size: 11, family: "system-ui, sans-serif" }, paper_bgcolor: back, plot_bgcolor: back,
      xaxis: { ...axis, showgrid: false, fixedrange: !onZoom, ...(isShort && { dtick: 1 }) },
      yaxis: { ...axis, fixedrange: true, exponentformat: "e" },
      showlegend: false, hovermode: false,
    };
    const data = traces.flatMap(plotted);
    const isFirst = this.#drawn === null;
    if (this.#drawn === (this.#drawn = JSON.stringify([data, layout]))) return;
    Plotly.react(this.#plot, data, layout, { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false });
    if (isFirst) this.#plot.on("plotly_relayout", (to) => "xaxis.range[0]" in to && this.#zoom(to));
    this.#show(this.#points().find((point) => point.x === this.#current?.x && point.trace.name === this.#current.trace.name));
  }

  // The URL holds the zoom, for all charts at once. So Plotly's own is undone.
  #zoom(to) {
    this.content.onZoom(to["xaxis.range[0]"], to["xaxis.range[1]"]);
    Plotly.relayout(this.#plot, { "xaxis.autorange": true });
  }

  #points() {
    const { xaxis, yaxis } = this.#plot._fullLayout ?? {};
    const { traces } = this.content;
    const preferred = traces.filter((trace) => trace.preferred && trace.x.length);
    const sums = new Map();
    const points = (xaxis ? (preferred.length ? preferred : traces) : []).flatMap((trace) => trace.x.map((x, k) => {
      const y = trace.isStacked ? sums.set(x, (sums.get(x) ?? 0) + trace.y[k]).get(x) : trace.y[k];
      const top = isDrawn(y) ? yaxis.l2p(y) + yaxis._offset : yaxis._offset;
      return { trace, k, x, y, top, left: xaxis.l2p(x) + xaxis._offset };
    }));
    return points.filter((point) => point.y != null).sort((a, b) => a.x - b.x);
  }

  #pointAt({ clientX, clientY }) {
    const { left, top } = this.#plot.getBoundingClientRect();
    this.#show(nearest(this.#points(), [clientX - left, clientY - top]));
  }

  // Only the curves that have this very step give a value.
  #show(point) {
    this.#current = point;
    this.#dot.hidden = !point;
    if (!point) return this.#readout.replaceChildren();
    Object.assign(this.#dot.style, { left: `${point.left}px`, top: `${point.top}px` });
    const values = [...new Set([point.trace, ...this.content.traces])].flatMap((trace, k) => {
      const y = trace === point.trace ? trace.y[point.k] : trace.y[trace.x.indexOf(point.x)];
      return y == null ? [] : [" · ", el("span", { class: !k && "chosen" }, trace.name && [isolated(trace.name), " "], el("b", {}, number(y)))];
    });
    patchChildren(this.#readout, [el("span", {}, point.trace.labels?.[point.k] ?? `Step ${point.x}`, values)]);
  }

  #open() {
    if (this.#current) this.content.onOpen?.(this.#current);
  }

  #onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") return this.#open();
    const all = this.#points();
    const names = [...new Set(all.map(({ trace }) => trace.name))];
    const turn = { ArrowUp: names.length - 1, ArrowDown: 1 }[event.key] ?? 0; // to another curve
    const name = names[(Math.max(names.indexOf(this.#current?.trace.name), 0) + turn) % names.length];
    const points = all.filter(({ trace }) => trace.name === name);
    const { trace: own, k: place, x: step } = this.#current ?? {};
    const at = points.findIndex(({ k, x }) => (own?.name === name ? k === place : x >= step));
    const extreme = (sign) => points.reduce((best, point, k) => (sign * point.y > sign * points[best].y || !isDrawn(points[best].y) ? k : best), 0);
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at, ArrowDown: at, Home: 0, End: Infinity, l: extreme(-1), h: extreme(1) }[keyOf(event)];
    if (to === undefined) return;
    event.preventDefault();
    this.#show(points[Math.max(0, Math.min(to, points.length - 1))]);
  }
}
customElements.define("run-chart", Chart);

export function chart(title, content, { button, isLarge, below } = {}) {
  return el("section", { class: `card figure ${isLarge ? "large" : ""}`, id: `chart:${title}` },
    el("div", { class: "row" }, el("h2", {}, title), button),
    el("run-chart", { tabindex: 0, role: "img", "aria-label": title, content }), below);
}
