import { COLOURS, address, api, card, chart, el, note, number } from "./parts.js";

function member(run, row) {
  const sign = row.advantage > 0 ? "good" : row.advantage < 0 && "bad";
  return el("section", { class: "card member" },
    el("div", { class: "row" },
      el("b", {}, `Reward ${number(row.reward)}`),
      el("span", { class: sign || "faint" }, `advantage ${row.advantage > 0 ? "+" : ""}${number(row.advantage)}`)),
    el("div", { class: "row" },
      el("h2", {}, `${number(row.length)} sampled, ${row.finish}`),
      el("a", { class: "end", href: address("sample", { run, step: row.step, line: row.line }) }, "Tokens")),
    el("pre", {}, row.text));
}

export async function group(values) {
  const { run } = values;
  const found = await api("group", values);
  const { step } = found.samples[0];
  const open = ({ pointIndex }) => (location.hash = address("group", { run, step: found.steps[pointIndex].step, line: found.steps[pointIndex].line }));
  const across = (name) => chart(`This prompt's ${name} by step`, [{
    x: found.steps.map((each) => each.step), y: found.steps.map((each) => each[name]),
    mode: "lines+markers", line: { color: COLOURS[0] },
  }], open);
  return [
    el("div", { class: "row" }, el("h1", {}, `Prompt #${found.index}`, step >= 0 && ` at step ${step}`),
      el("a", { href: address("samples", { run, prompt: found.index }) }, "All its samples")),
    note(found.missing),
    card("Prompt", el("pre", {}, found.prompt)),
    el("div", { class: "grid" }, found.samples.map((row) => member(run, row))),
    found.steps.length > 1 && el("div", { class: "grid" }, across("reward"), across("length")),
  ];
}
