// Draws the view that the URL names, and again when a run has changed.
import { el, patchChildren } from "./dom.js";
import { group } from "./group.js";
import { leave, restore } from "./history.js";
import { overview } from "./overview.js";
import { Refusal, address, api, go, note } from "./parts.js";
import { sample } from "./sample.js";
import { samples } from "./samples.js";

const VIEWS = { overview, samples, group, sample };
const FOLLOW_MS = 1500;
const [main, nav, root, status] = ["main", "nav", "html", "#status"].map((name) => document.querySelector(name));
let drawn = {}; // the runs' state and the subject of the page, as they were last drawn
let returningTo = null;
let latest = 0;
let heardAt = new Date();

function place() {
  const [, name, search] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [];
  return [Object.hasOwn(VIEWS, name) ? name : "overview", Object.fromEntries(new URLSearchParams(search))];
}

function drawNav(name, values, runs) {
  const { run, evaluation, solved_at: solvedAt } = values;
  const link = (view, text) => el("a", { href: address(view, { run, evaluation, solved_at: solvedAt }), "aria-current": view === name && "page" }, text);
  const kept = name === "overview" && { ...values, evaluation: null };
  const onchange = ({ target }) => go(kept ? name : "samples", { ...kept, run: target.value });
  const options = runs.map(({ id, label }) => el("option", { value: id, selected: id === run }, label));
  const unknown = !runs.some(({ id }) => id === run) && el("option", { value: "", selected: true }, "Choose a run");
  patchChildren(nav, [link("overview", "Overview"), link("samples", "Samples"), el("select", { onchange, "aria-label": "Run" }, options, unknown)]);
}

// The runs' state, or null if the viewer does not answer. The header says which.
async function hear() {
  const runs = await api("runs").catch(() => null);
  const indexing = runs?.find((run) => run.progress !== null);
  if (runs) heardAt = new Date();
  status.className = runs ? "faint" : "bad";
  const text = !runs ? `Not following: the viewer has not answered since ${heardAt.toLocaleTimeString()}`
    : indexing ? `Indexing ${indexing.label}, ${Math.floor(100 * indexing.progress)}% of its files` : "Following";
  if (status.textContent !== text) status.textContent = text;
  return runs;
}

async function draw() {
  const turn = ++latest;
  const runs = await hear();
  if (!runs || turn !== latest) return (drawn.state = null);
  const [name, values] = place();
  if (!values.run) history.replaceState(history.state, "", address(name, Object.assign(values, { run: runs[0].id })));
  drawNav(name, values, runs);
  let [parts, state] = [null, JSON.stringify(runs)];
  try {
    if (!runs.some(({ id }) => id === values.run)) throw new Refusal(`This link is to the run ${values.run}, which the viewer was not started with.`);
    parts = await VIEWS[name](values, runs);
  } catch (error) {
    parts = [note(error instanceof Refusal ? error.message : `This view could not be drawn, and will be tried again: ${error.message}`)];
    if (!(error instanceof Refusal)) state = null;
  }
  if (turn !== latest) return;
  // Another colour, order, filter or zoom of the same subject leaves the reader where they are.
  const subject = JSON.stringify([name, values.run, values.id, values.page]);
  if (main.dataset.view !== name) main.replaceChildren();
  main.dataset.view = name;
  patchChildren(main, parts.flat().filter(Boolean));
  if (returningTo) restore(returningTo);
  else if (subject !== drawn.subject) scrollTo(0, 0);
  [drawn, returningTo] = [{ state, subject }, null];
}

let drawing = null;
async function follow() {
  await drawing; // or a redraw would overtake a slow view
  const runs = !document.hidden && (await hear());
  if (runs && JSON.stringify(runs) !== drawn.state) await draw();
  setTimeout(follow, FOLLOW_MS);
}

function navigate() {
  returningTo = leave();
  drawing = draw();
}

root.dataset.theme = localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
document.querySelector("#theme").addEventListener("click", () => {
  localStorage.theme = root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
  for (const chart of main.querySelectorAll("run-chart")) chart.draw(chart.content);
});
addEventListener("hashchange", navigate);
navigate();
follow();
