import { address, api, el, number, query } from "./parts.js";

export const TROUBLES = {
  no_signal: "groups with no signal",
  cut_off: "samples cut off",
  repetitive: "repetitive samples",
  never_solved: "prompts never solved",
  always_solved: "prompts always solved",
};
const INPUTS = {
  step: "Step", prompt: "Prompt", min_reward: "Reward from", max_reward: "to",
  min_length: "Length from", max_length: "to", version: "Last version",
};

export function table(values, { rows }, hasSteps) {
  const { run, sort = "step" } = values;
  const isDescending = values.descending === "true";
  const columns = ["step", "prompt", "reward", "length", "finish", "version", "gap"].slice(hasSteps ? 0 : 1);
  const head = (name) => el("th", {}, el(
    "a", { href: address("samples", { ...values, page: null, sort: name, descending: name === sort && !isDescending }) },
    name[0].toUpperCase() + name.slice(1), name === sort && (isDescending ? " ↓" : " ↑")));
  const line = (row) => {
    const link = (view, text) => el("a", { href: address(view, { run, step: row.step, line: row.line }) }, text);
    const cells = {
      prompt: link("group", `#${row.prompt}`),
      finish: el("span", { class: row.finish !== "stop" && "bad" }, row.finish, row.repeats && ", repeats"),
      version: row.version,
    };
    return el("tr", {}, columns.map((name) => el("td", {}, cells[name] ?? number(row[name]))),
      el("td", { class: "preview" }, link("sample", row.preview.trim() || "(no text)")));
  };
  return el("div", { class: "card" },
    el("table", {}, el("thead", {}, el("tr", {}, columns.map(head), el("th", {}, "Text"))), el("tbody", {}, rows.map(line))),
    !rows.length && el("p", { class: "faint" }, "No sample matches."));
}

function filters(values) {
  const apply = (event) => {
    event.preventDefault();
    location.hash = address("samples", { ...values, page: null, ...Object.fromEntries(new FormData(form)) });
  };
  const input = (name, text) => el("label", {}, text, el("input", { name, value: values[name] }));
  const select = (name, text, choices) => el("label", {}, text, el("select", { name, onchange: apply },
    [["", "any"], ...choices].map(([value, shown]) => el("option", { value, selected: value === values[name] }, shown))));
  const form = el("form", { class: "row", onsubmit: apply },
    Object.entries(INPUTS).map((entry) => input(...entry)),
    select("finish", "Finish", ["stop", "length", "timeout", "abort"].map((name) => [name, name])),
    select("trouble", "Trouble", Object.entries(TROUBLES)), input("text", "Text contains"), el("button", {}, "Filter"));
  return form;
}

export async function samples(values, runs) {
  const found = await api("samples", values).catch((error) => ({ rows: [], total: 0, error }));
  const page = Number(values.page ?? 0);
  const first = page * found.page_rows;
  const turn = (by, text) => el("a", { href: address("samples", { ...values, page: page + by }) }, text);
  const count = found.rows.length ? `${number(first + 1)} to ${number(first + found.rows.length)} of ${number(found.total)}` : "";
  return [
    filters(values),
    el("div", { class: "row" }, el("span", { id: "count", class: found.error ? "bad" : "faint" }, found.error?.message ?? count),
      page > 0 && turn(-1, "← Previous"), first + found.rows.length < found.total && turn(1, "Next →"),
      found.total > 0 && el("a", { class: "end", href: `api/export?${query(values)}` }, `Export ${number(found.total)} as JSONL`)),
    table(values, found, runs[values.run]?.is_folder),
  ];
}
