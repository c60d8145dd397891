// What the views share.
import { el } from "./dom.js";

export function query(values) {
  return new URLSearchParams(Object.entries(values).filter(([, x]) => x != null && x !== "" && x !== false));
}

export const address = (view, values) => `#/${view}?${query(values)}`;

export function go(view, values) {
  location.hash = address(view, values);
}

export class Refusal extends Error {}

export async function api(route, values = {}) {
  const signal = route === "runs" ? AbortSignal.timeout(5000) : null;
  const response = await fetch(`api/${route}?${query(values)}`, { signal });
  if (!response.ok) throw new Refusal(await response.text());
  return response.json();
}

// A value that is not finite arrives as its name.
export function number(value) {
  if (value == null) return "–";
  if (!Number.isFinite(+value)) return String(value).replace("Infinity", "∞");
  if (Number.isInteger(value) || Math.abs(value) >= 1000) return (Math.round(value) || 0).toLocaleString("en");
  const rounded = Number(value.toPrecision(3));
  return Math.abs(value) < 0.001 ? rounded.toExponential() : String(rounded);
}

// The server has rounded it, to more digits than usual where it is close to a whole number.
export const reward = ({ shown_reward: value }) => (Math.abs(value) > 0.9 && Math.abs(value) < 10 ? String(value) : number(value));
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const card = (title, ...children) => el("section", { class: "card" }, el("h2", {}, title), ...children);
export const note = (text) => text && el("p", { class: "note" }, text);
export const isolated = (text) => el("bdi", {}, text); // so that right-to-left text reorders nothing else
export const textBlock = (text) => el("pre", { tabindex: 0 }, text);

export function tile(label, value, href, isTrouble, ...more) {
  const isText = typeof value === "string" || (value && typeof value === "object");
  const shown = isText ? (typeof value === "string" ? value : JSON.stringify(value)) : number(value);
  return el(href ? "a" : "div", { class: `card ${isTrouble ? "trouble" : ""}`, href }, el("b", { dir: "auto" }, shown), label, more);
}

export function brokenLines({ count, lines }, from) {
  const more = count > lines.length ? [`and ${number(count - lines.length)} more`] : [];
  return count > 0 && el("details", { class: "note broken" },
    el("summary", {}, `${counted(count, "broken line")} left out of ${from}`), [...lines, ...more].join("\n"));
}

// "1 to 50 of 300", with links to the other pages.
export function pager(view, values, { rows, first, size, total }) {
  const turn = (by, text) => el("a", { id: `page${by}`, href: address(view, { ...values, page: first / size + by }) }, text);
  return [
    el("span", { id: "count", class: "faint" }, rows.length ? `${number(first + 1)} to ${number(first + rows.length)} of ${number(total)}` : "No sample matches."),
    first > 0 && turn(-1, "← Previous"),
    first + rows.length < total && turn(1, "Next →"),
  ];
}

export function titleOf({ input, prompt, step, evaluation }) {
  return [`Prompt #${prompt}`, input && ` of ${input}`, step >= 0 && ` at step ${step}`, evaluation && `, in ${evaluation}`].filter(Boolean).join("");
}

// A form whose fields are values of the URL.
export function form(view, values, fields, button) {
  const onsubmit = (event) => {
    event.preventDefault();
    go(view, { ...values, page: null, ...Object.fromEntries(new FormData(event.currentTarget)) });
  };
  return el("form", { id: "form", class: "row", onsubmit }, fields, el("button", { id: "apply" }, button));
}

export function input(values, name, text, placeholder) {
  return el("label", { id: `for-${name}` }, text, el("input", { name, value: values[name], placeholder, dir: "auto", autocomplete: "off" }));
}

export function select(values, name, text, choices) {
  const chosen = values[name] ?? "";
  const all = choices.some(([value]) => value === chosen) ? choices : [...choices, [chosen, chosen]];
  const onchange = ({ target: { form: own } }) => {
    if (name === "evaluation" && own.elements.input) own.elements.input.value = ""; // its samples name none
    own.requestSubmit();
  };
  const options = all.map(([value, shown]) => el("option", { value, selected: value === chosen }, shown));
  return el("label", { id: `for-${name}` }, text, el("select", { name, onchange }, options));
}

export function evaluations(values, choices) {
  const names = choices.evaluation.filter(Boolean);
  return (names.length > 0 || values.evaluation) && select(values, "evaluation", "Samples of", [["", "training"], ...names.map((name) => [name, name])]);
}

// An export of an evaluation has no training samples, so it opens at that evaluation.
export function skipEmptyTraining(view, values, run, { evaluation: names }) {
  if (!run.is_folder && !values.evaluation && names[0]) location.replace(address(view, { ...values, evaluation: names[0] }));
}

export const COLOURS = ["#5470e6", "#e8833a", "#2aa889", "#c65ac2", "#b8a021", "#8c8f99"];
export const colour = (place) => COLOURS[place % COLOURS.length];
