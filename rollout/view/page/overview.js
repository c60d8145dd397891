import { chart } from "./chart.js";
import { charts, listed, notFinite } from "./curves.js";
import { el } from "./dom.js";
import { Refusal, address, api, brokenLines, colour, counted, evaluations, form, go, input, isolated, note, number, skipEmptyTraining, tile } from "./parts.js";
import { table, troubleNames } from "./samples.js";

function histogram(name, bins, selected) {
  const labels = bins.map(({ low, high }) => (low === high ? number(low) : `${number(low)} to ${number(high)}`));
  const bars = { x: bins.map((bin) => bin.x), y: bins.map((bin) => bin.n), width: bins[0]?.width, labels, name: "samples", colour: colour(0) };
  const onOpen = ({ k }) => go("samples", { ...selected, [`min_${name}`]: bins[k].low, [`max_${name}`]: bins[k].high });
  return bins.length > 0 && chart(`Samples by ${name}`, { traces: [bars], onOpen });
}

// A step's gap may cover samples whose own was not stored.
function largestGap(summary, { curves }, selected) {
  const logged = curves.find((curve) => curve.figure === "logprob_gap" && curve.series === (selected.evaluation ?? ""));
  const gaps = [summary.gap, ...(logged?.values ?? [])].filter((gap) => gap != null);
  const steps = logged ? notFinite(logged) : [];
  const largest = gaps.reduce((most, gap) => Math.max(most, +gap), 0);
  const href = address("samples", { ...selected, sort: "gap", descending: true });
  return gaps.length > 0 && tile("largest gap", largest, href, !Number.isFinite(largest), steps.length > 0 && `, not finite in ${counted(steps.length, "step")}`);
}

function legend(values, runs) {
  const hidden = listed(values.hide);
  return runs.filter((run) => run.is_folder).map((run) => {
    const isShown = !hidden.includes(run.id);
    const onchange = () => go("overview", { ...values, hide: (isShown ? [...hidden, run.id] : hidden.filter((id) => id !== run.id)).join(",") });
    const box = el("input", { type: "checkbox", checked: isShown, onchange, style: `accent-color: ${colour(runs.indexOf(run))}` });
    return el("label", { class: "inline" }, box, isolated(run.label));
  });
}

export async function overview(values, runs) {
  const run = runs.find((each) => each.id === values.run);
  const selected = { run: run.id, evaluation: values.evaluation, solved_at: values.solved_at };
  let problem = !(Number(values.from ?? 0) <= Number(values.to ?? Infinity)) && "The steps to show must be numbers, with the lower one first.";
  const withoutThreshold = (error) => {
    if (!(error instanceof Refusal && selected.solved_at)) throw error;
    problem = error.message;
    return api("overview", Object.assign(selected, { solved_at: null }));
  };
  const [summary, logs] = await Promise.all([api("overview", selected).catch(withoutThreshold), api("curves")]);
  skipEmptyTraining("overview", values, run, summary.choices);
  const troubles = Object.entries(troubleNames(summary.solved_at)).map(([trouble, name]) => {
    const count = summary.troubles[trouble];
    return (count > 0 || trouble !== "not_finite") && tile(name, count, address("samples", { ...selected, trouble }), count > 0);
  });
  const hasCurves = run.is_folder && runs.some((each) => logs[each.id].curves.length);
  const zoom = hasCurves && [input(values, "from", "Show steps from"), input(values, "to", "to")];
  const fields = [evaluations(values, summary.choices), input(values, "solved_at", "Solved from reward", summary.solved_at), zoom];
  const isEmpty = !summary.choices.evaluation.length && !summary.broken.count && run.progress === null;
  return [
    el("div", { class: "row", id: "title" }, el("h1", { title: run.path }, isolated(run.label)), hasCurves && runs.length > 1 && legend(values, runs)),
    isEmpty && note(`${run.path} has no samples yet. They will show here when the run writes them.`),
    run.progress !== null && note("The samples are still being indexed, so these totals cover only some of them."),
    el("div", { class: "tiles", id: "totals" },
      tile("samples", summary.samples, address("samples", selected)), tile("mean reward", summary.reward), tile("mean length", summary.length),
      troubles, largestGap(summary, logs[run.id], selected)),
    brokenLines(summary.broken, "these totals"),
    el("div", { class: "row", id: "controls" }, form("overview", values, fields, "Apply"),
      (values.from || values.to) && el("span", { class: "faint" }, "Totals and histograms cover the whole run. ",
        el("a", { href: address("overview", { ...values, from: null, to: null }) }, "Show all steps")),
      hasCurves && el("span", { class: "faint end" }, "Click a step to read its samples, or drag to zoom. Keys: arrows, L and H for the lowest and highest, Enter.")),
    problem && el("p", { class: "bad", role: "alert" }, problem),
    run.is_folder && runs.map(({ id, label }) => brokenLines({ count: logs[id].broken.length, lines: logs[id].broken.slice(0, 20) }, `the curves of ${label}`)),
    el("div", { class: "grid", id: "charts" }, hasCurves && charts(values, runs, logs),
      Object.entries(summary.histograms).map(([name, bins]) => histogram(name, bins, selected))),
    !run.is_folder && table(selected, await api("samples", selected)),
  ];
}
