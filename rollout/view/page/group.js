import { chart } from "./chart.js";
import { el } from "./dom.js";
import { address, api, brokenLines, card, colour, go, note, number, pager, reward, textBlock, titleOf } from "./parts.js";

export async function group(values) {
  const { run } = values;
  const found = await api("group", values);
  const { input, prompt, step, evaluation } = found.member;
  const itsPrompt = { run, evaluation, input, prompt };
  const atItsStep = step >= 0 && { min_step: step, max_step: step };
  const member = (row) => el("section", { class: "card member", id: `member-${row.id}` },
    el("div", { class: "row" },
      el("b", {}, `Reward ${reward(row)}`),
      el("span", { class: row.advantage > 0 ? "good" : row.advantage < 0 ? "bad" : "faint" }, `advantage ${row.advantage > 0 ? "+" : ""}${number(row.advantage)}`)),
    el("div", { class: "row" },
      el("h2", {}, `${number(row.length)} sampled, ${row.finish}`),
      el("a", { class: "end", href: address("sample", { ...itsPrompt, ...atItsStep, id: row.id }) }, "Tokens")),
    textBlock(row.text));
  const across = (name) => chart(`This prompt's ${name} by step`, {
    traces: [{ x: found.steps.map((each) => each.step), y: found.steps.map((each) => each[name]), colour: colour(0) }],
    onOpen: ({ k }) => go("group", { run, id: found.steps[k].id }),
  });
  return [
    el("div", { class: "row", id: "title" }, el("h1", {}, titleOf(found.member)), el("a", { href: address("samples", itsPrompt) }, "All its samples")),
    note(found.caveat),
    el("div", { class: "beside", id: "prompt" }, card("Prompt", textBlock(found.prompt)), found.expected != null && card("Expected answer", textBlock(found.expected))),
    el("div", { class: "row", id: "pages" }, pager("group", values, found)),
    brokenLines(found.broken, "this step, so the group may lack samples"),
    el("div", { class: "grid", id: "members" }, found.rows.map(member)),
    found.steps.length > 1 && el("div", { class: "grid", id: "charts" }, across("reward"), across("length")),
  ];
}
