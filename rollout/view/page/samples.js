import { el } from "./dom.js";
import { Refusal, address, api, brokenLines, evaluations, form, input, note, number, pager, query, reward, select, skipEmptyTraining } from "./parts.js";

export const troubleNames = (solvedAt) => ({
  no_signal: "groups with no signal",
  cut_off: "samples cut off",
  repetitive: "repetitive samples",
  not_finite: "samples whose reward or gap is not finite",
  never_solved: `prompts never solved (reward ≥ ${solvedAt})`,
  always_solved: `prompts always solved (reward ≥ ${solvedAt})`,
});
const RANGES = { reward: "Reward from", length: "Length from" };

function preview({ preview: text, match, is_in_prompt: isInPrompt }) {
  if (!match) return text.trim() || "(no text)";
  return [isInPrompt && el("span", { class: "faint" }, "In the prompt: "), match[0], el("mark", {}, match[1]), match[2]];
}

export function table(values, { rows, choices }) {
  const { run, sort = "step" } = values;
  const isDescending = values.descending === "true";
  const columns = [choices.has_step.includes(true) && "step", choices.input.some(Boolean) && "input", "prompt", "reward", "length", "finish", "version", "gap"].filter(Boolean);
  const head = (name) => el("th", {}, el(
    "a", { href: address("samples", { ...values, page: null, sort: name, descending: name === sort && !isDescending }) },
    name[0].toUpperCase() + name.slice(1), name === sort && (isDescending ? " ↓" : " ↑")));
  const line = (row) => {
    const cells = {
      prompt: el("a", { href: address("group", { run, id: row.id }) }, `#${row.prompt}`),
      finish: el("span", { class: row.finish !== "stop" && "bad" }, row.finish, row.repeats && ", repeats"),
      reward: reward(row), version: row.version, input: row.input,
    };
    const link = el("a", { href: address("sample", { ...values, page: null, id: row.id }) }, preview(row));
    return el("tr", { id: `row-${row.id}` }, columns.map((name) => el("td", {}, cells[name] ?? number(row[name]))), el("td", { class: "preview", dir: "auto" }, link));
  };
  return el("div", { class: "card wide", id: "table" },
    el("table", {}, el("thead", {}, el("tr", {}, columns.map(head), el("th", {}, "Text"))), el("tbody", {}, rows.map(line))));
}

function filters(values, { choices, solved_at: solvedAt }) {
  const range = ([name, text]) => [input(values, `min_${name}`, text), input(values, `max_${name}`, "to")];
  const oneOf = (name, text, pairs) => select(values, name, text, [["", "any"], ...pairs]);
  const own = (name) => choices[name].filter(Boolean).map((value) => [value, value]);
  return form("samples", values, [
    evaluations(values, choices), (choices.has_step.includes(true) || values.min_step || values.max_step) && range(["step", "Step from"]),
    (own("input").length > 0 || values.input) && oneOf("input", "Input", own("input")), input(values, "prompt", "Prompt"),
    Object.entries(RANGES).map(range), input(values, "version", "Last version"), oneOf("finish", "Finish", own("finish")),
    oneOf("trouble", "Trouble", Object.entries(troubleNames(solvedAt))),
    (values.trouble?.endsWith("solved") || values.solved_at) && input(values, "solved_at", "Solved from reward", solvedAt),
    input(values, "text", "Text contains"),
  ], "Filter");
}

export async function samples(values, runs) {
  let found;
  try {
    found = await api("samples", values);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    return [filters(values, await api("overview", { run: values.run })), el("p", { class: "bad", role: "alert" }, error.message)];
  }
  skipEmptyTraining("samples", values, runs.find((run) => run.id === values.run), found.choices);
  const exported = query({ ...values, page: null, upto: found.upto, total: found.total });
  return [
    filters(values, found),
    el("div", { class: "row", id: "pages" }, pager("samples", values, found),
      found.total > 0 && el("a", { class: "end", id: "export", href: `api/export?${exported}` }, `Export ${number(found.total)} as JSONL`)),
    brokenLines(found.broken, "this count"),
    found.lacks_prompts && note("Without the run's tokenizer, only each sample's last reply was searched. Give it as --tokenizer."),
    table(values, found),
  ];
}
