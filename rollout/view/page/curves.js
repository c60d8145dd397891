// Every figure of the runs' logs, as charts over steps.
import { chart } from "./chart.js";
import { el } from "./dom.js";
import { address, colour, go, isolated, number } from "./parts.js";

// These come first. Any other figure follows under its own name.
const TITLES = {
  reward: "Reward",
  loss: "Loss",
  length_mean: "Length in tokens",
  truncated: "Share cut off",
  equal_reward_groups: "Share of groups with no signal",
  logprob_gap: "Log-probability gap to the trainer",
  staleness_mean: "Staleness",
  tokens_per_second: "Tokens per second",
};
const PHASES = { wait_seconds: "waiting for samples", train_seconds: "training", push_seconds: "pushing" };
const NAMED_STEPS = 12;

export const listed = (text) => (text ? text.split(",") : []);
export const notFinite = ({ steps, values }) => steps.filter((_, k) => typeof values[k] === "string");

// The lengths of a line's dashes and gaps. Every series gets its own pattern.
const dashesOf = (place) => [null, [7, 3], [2, 3]][place] ?? (place ? [7, 3, ...Array(place - 2).fill([2, 3]).flat()] : null);

function swatch({ colour: own, dashes, isStacked }) {
  let end = 0;
  const stops = (dashes ?? [9]).map((length, k) => `${k % 2 ? "transparent" : own} ${end}px ${(end += length)}px`);
  return el("i", { class: "swatch", style: `height: ${isStacked ? 8 : 2}px; background: repeating-linear-gradient(90deg, ${stops})` });
}

// Where a point's samples are.
function samplesOf({ run, series, isEvaluation }, step) {
  return { run, [isEvaluation ? "evaluation" : "input"]: series, min_step: step, max_step: step };
}

function breaks(trace) {
  const steps = notFinite({ steps: trace.x, values: trace.y });
  const link = (step, k) => [k > 0 && ", ", el("a", { href: address("samples", samplesOf(trace, step)) }, `${step}`), ` (${number(trace.y[trace.x.indexOf(step)])})`];
  return steps.length > 0 && el("p", { class: "bad breaks" }, trace.name && [isolated(trace.name), ": "], `Not finite at step${steps.length > 1 ? "s" : ""} `,
    steps.slice(0, NAMED_STEPS).map(link), steps.length > NAMED_STEPS && ` and ${number(steps.length - NAMED_STEPS)} more`);
}

// The selected run's phases, stacked up to the whole step.
function phases(run, { curves }) {
  const own = (figure) => curves.find((curve) => curve.figure === figure && !curve.series);
  const parts = Object.entries(PHASES).filter(([figure]) => own(figure)).map(([figure, name]) => ({ ...own(figure), name }));
  const whole = own("step_seconds");
  if (parts.length + Boolean(whole) < 2) return [];
  const byStep = parts.map(({ steps, values }) => new Map(steps.map((step, k) => [step, values[k]])));
  const rest = whole?.values.map((value, k) => Math.max(byStep.reduce((left, each) => left - (each.get(whole.steps[k]) ?? 0), value), 0));
  return [...parts, ...(whole ? [{ steps: whole.steps, values: rest, name: "the rest" }] : [])]
    .map((part, k) => ({ ...part, run, colour: colour(k), isStacked: true }));
}

export function charts(values, runs, logs) {
  const shown = runs.filter((run) => !listed(values.hide).includes(run.id) && logs[run.id].curves.length);
  const allSeries = [...new Set(["", ...shown.flatMap((run) => logs[run.id].curves.map((curve) => curve.series))])];
  const figures = new Map(Object.keys(TITLES).map((figure) => [figure, []]));
  figures.set("Where each step's time went, in seconds", phases(values.run, logs[values.run]));
  for (const run of shown) {
    for (const curve of logs[run.id].curves) {
      const place = allSeries.indexOf(curve.series);
      const look = shown.length > 1 ? { colour: colour(runs.indexOf(run)), dashes: dashesOf(place) } : { colour: colour(runs.indexOf(run) + place) };
      const name = [shown.length > 1 && run.label, curve.series || (allSeries.length > 1 && "training")].filter(Boolean).join(" ");
      const isEvaluation = logs[run.id].evaluations.includes(curve.series);
      figures.set(curve.figure, [...(figures.get(curve.figure) ?? []), { ...curve, ...look, name, isEvaluation, run: run.id, preferred: run.id === values.run }]);
    }
  }
  const [from, to] = [values.from ?? -Infinity, values.to ?? Infinity].map(Number);
  const isInside = (step) => !(step < from || step > to);
  const onOpen = ({ trace, x }) => go("samples", samplesOf(trace, x));
  const onZoom = (low, high) => go("overview", { ...values, from: Math.max(Math.floor(low), 0), to: Math.ceil(high) });
  const rank = ([figure]) => (figure === "reward" ? 0 : figure.startsWith("reward/") || figure.startsWith("pass@") ? 1 : 2);
  return [...figures].filter(([, curves]) => curves.length).sort((a, b) => rank(a) - rank(b)).map(([figure, curves]) => {
    const traces = curves.map((curve) => ({ ...curve, x: curve.steps.filter(isInside), y: curve.values.filter((_, k) => isInside(curve.steps[k])) }));
    const isLarge = values.large === figure;
    const button = el("a", { class: "end", href: address("overview", { ...values, large: !isLarge && figure }) }, isLarge ? "Shrink" : "Enlarge");
    const legend = traces.some((trace) => trace.series || trace.isStacked || !trace.preferred)
      && el("div", { class: "row legend faint" }, traces.map((trace) => el("span", {}, swatch(trace), isolated(trace.name))));
    const title = Object.hasOwn(TITLES, figure) ? TITLES[figure] : figure;
    return chart(title, { traces, onOpen, onZoom }, { button, isLarge, below: [legend, traces.map(breaks)] });
  });
}
