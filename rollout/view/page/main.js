// Draws the view that the URL names, and again when a run has grown.
import { group } from "./group.js";
import { overview } from "./overview.js";
import { address, api, el, note } from "./parts.js";
import { sample } from "./sample.js";
import { samples } from "./samples.js";

const VIEWS = { overview, samples, group, sample };
const FOLLOW_MS = 2000;
const [main, nav, root] = ["main", "nav", "html"].map((tag) => document.querySelector(tag));
let drawn = ""; // the runs' state
let latest = 0;

function place() {
  const [, name, search] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [];
  const values = { run: 0, ...Object.fromEntries(new URLSearchParams(search)) };
  return [Object.hasOwn(VIEWS, name) ? name : "overview", values];
}

function drawNav(name, run, runs) {
  const link = (view, text) => el("a", { href: address(view, { run }), "aria-current": view === name && "page" }, text);
  const onchange = ({ target }) => (location.hash = address(name === "overview" ? name : "samples", { run: target.value }));
  const options = runs.map((each, k) => el("option", { value: k, selected: k == run }, runs.some((x) => x !== each && x.name === each.name) ? each.path : each.name));
  nav.replaceChildren(link("overview", "Overview"), link("samples", "Samples"), el("select", { onchange, "aria-label": "Run" }, options));
}

function brokenLines({ broken, broken_count: count }) {
  return count > 0 && note(`${count} broken line${count > 1 ? "s are" : " is"} left out:\n${broken.join("\n")}`);
}

async function draw() {
  const [name, values] = place();
  const turn = ++latest;
  let parts;
  try {
    const state = await api("runs");
    drawn = JSON.stringify(state);
    document.querySelector("#status").textContent = state.is_ready ? "" : "Indexing the samples…";
    drawNav(name, values.run, state.runs);
    parts = [await VIEWS[name](values, state.runs), brokenLines(state.runs[values.run])];
  } catch (error) {
    parts = [note(error.message)];
  }
  if (turn !== latest) return;
  for (const old of main.querySelectorAll(".chart")) Plotly.purge(old);
  main.replaceChildren(...parts.flat().filter(Boolean));
  for (const node of main.querySelectorAll(".chart")) node.draw();
  main.dataset.view = name;
}

async function follow() {
  const isBusy = document.hidden || document.activeElement.matches("input, select") || String(getSelection());
  const isFixed = main.querySelector(".turns"); // a sample never changes
  const state = isBusy || isFixed ? null : await api("runs").catch(() => null);
  if (state && JSON.stringify(state) !== drawn) await draw();
  setTimeout(follow, FOLLOW_MS);
}

root.dataset.theme = localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
document.querySelector("#theme").addEventListener("click", () => {
  localStorage.theme = root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
  draw();
});
addEventListener("hashchange", () => draw().then(() => scrollTo(0, 0)));
draw().then(() => setTimeout(follow, FOLLOW_MS));
