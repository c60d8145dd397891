import { COLOURS, address, api, chart, el, label, note, tile } from "./parts.js";
import { TROUBLES, table } from "./samples.js";

const TITLES = {
  reward: "Reward",
  length_mean: "Length in tokens",
  truncated: "Share cut off",
  equal_reward_groups: "Share of groups with no signal",
  staleness_mean: "Staleness",
  logprob_gap: "Log-probability gap to the trainer",
  tokens_per_second: "Tokens per second",
  push_seconds: "Seconds per push",
};

function curves(runs) {
  const all = new Set(runs.flatMap((run) => Object.keys(run.curves)));
  const [first, ...others] = Object.keys(TITLES);
  const names = [first, ...[...all].filter((name) => name.startsWith("reward/")), ...others];
  const open = (point) => (location.hash = address("samples", { run: point.curveNumber, step: point.x }));
  return names.filter((name) => all.has(name)).map((name) => {
    const traces = runs.map(({ curves: own, name: run }, k) => {
      const points = own[name] ?? [];
      return {
        x: points.map((point) => point[0]), y: points.map((point) => point[1]), name: label(run),
        mode: points.length < 40 ? "lines+markers" : "lines", marker: { size: 4 },
        line: { color: COLOURS[k % COLOURS.length], width: 1.8 }, hovertemplate: "%{y:.3~g}",
      };
    });
    return chart(TITLES[name] ?? name, traces, open);
  });
}

function histogram(name, bins) {
  const bars = { type: "bar", x: bins.map((bin) => bin.x), y: bins.map((bin) => bin.count), marker: { color: COLOURS[0] } };
  return bins.length > 0 && chart(`Samples by ${name}`, [bars]);
}

export async function overview({ run }, runs) {
  const summary = await api("summary", { run });
  const { is_folder: isFolder, path } = runs[run];
  const troubles = Object.entries(summary.troubles).map(([trouble, count]) =>
    tile(TROUBLES[trouble], count, address("samples", { run, trouble }), count > 0));
  const legend = runs.map((each, k) => {
    const entry = el("span", {}, `● ${each.name}`);
    entry.style.color = COLOURS[k % COLOURS.length];
    return each.is_folder && runs.length > 1 && entry;
  });
  const histograms = Object.entries(summary.histograms).map((entry) => histogram(...entry));
  const hint = isFolder && el("span", { class: "faint end" }, "Click a step to read its samples.");
  return [
    el("div", { class: "row" }, el("h1", {}, runs[run].name), legend, hint),
    !summary.samples && note(`No samples have been read from ${path} so far.`),
    el("div", { class: "tiles" },
      tile("samples", summary.samples, address("samples", { run })),
      tile("mean reward", summary.reward), tile("mean length", summary.length), troubles,
      summary.gap != null && tile("largest gap", summary.gap, address("samples", { run, sort: "gap", descending: true }))),
    el("div", { class: "grid" }, isFolder && curves(runs), histograms),
    !isFolder && table({ run }, await api("samples", { run }), false),
  ];
}
