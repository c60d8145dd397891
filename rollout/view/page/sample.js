import { el, keyOf } from "./dom.js";
import { address, api, card, colour, note, number, textBlock, tile, titleOf } from "./parts.js";
import { HINT } from "./tokens.js";

const MODES = { logprob: "Log-probability", version: "Version", mask: "Loss mask", trainer: "Gap to the trainer", teacher: "Gap to the teacher" };
const tint = (own, share) => `color-mix(in srgb, ${own} ${Math.round(65 * share)}%, transparent)`;
const swatch = (background, text) => el("span", { class: "key", style: `background: ${background}` }, text);

function tokensOf({ stored, pieces }) {
  const start = stored.prompt_ids.length;
  return [...stored.prompt_ids, ...stored.output_ids].map((id, place) => {
    const k = place - start;
    const token = { id, text: pieces ? pieces[place] : `${id} ` };
    if (k < 0 || stored.loss_mask?.[k] === 0) return token;
    const of = (values) => values && Number(values[k] ?? NaN); // a file holds NaN as null
    const version = stored.versions?.[k] ?? stored.weight_version;
    return { ...token, version, logprob: of(stored.logprobs), trainer: of(stored.trainer_logprobs), teacher: of(stored.teacher_logprobs) };
  });
}

// A token's colour, how extreme it is, and what the colours mean.
function scaleOf(mode, tokens) {
  const isGap = mode === "trainer" || mode === "teacher";
  const sizeOf = (token) => {
    const size = isGap ? token[mode] == null ? null : Math.abs(token[mode] - token.logprob) : -token.logprob;
    return Number.isNaN(size) ? Infinity : size;
  };
  const scale = (colourOf, legend) => ({ mode, sizeOf, colourOf, legend });
  if (mode === "mask") return scale(() => tint(colour(2), 0.5), "Coloured tokens are trained.");
  if (mode === "version") {
    const versions = [...new Set(tokens.map((token) => token.version))];
    const own = (version) => tint(colour(versions.indexOf(version)), 0.6);
    return scale((token) => own(token.version), ["Versions: ", versions.map((version) => swatch(own(version), version))]);
  }
  const sizes = tokens.map(sizeOf).filter((size) => size != null);
  if (!sizes.length) return scale(() => "", mode === "trainer" ? "The trainer's values were not stored: it calls batch.compare for that." : "Nothing was stored for this.");
  // The scale ends at this sample's extreme. The root keeps small values apart below a large one.
  const largest = sizes.filter(Number.isFinite).reduce((most, size) => Math.max(most, size), 0);
  const own = (size) => (size === Infinity ? "var(--alarm)" : tint(colour(isGap ? 3 : 1), Math.sqrt(size / (largest || 1))));
  const marks = largest ? [0, largest / 16, largest / 4, largest] : [0];
  const legend = marks.map((size) => swatch(own(size), number(isGap || !size ? size : -size)));
  return scale((token) => own(sizeOf(token)), [legend, sizes.includes(Infinity) && swatch(own(Infinity), "not finite")]);
}

function neighbours(values, { previous, next, number: place, total, page }) {
  const link = (name, id, text) => id && el("a", { id: name, href: address("sample", { ...values, id }), title: `Key: ${name[0].toUpperCase()}` }, text);
  const table = address("samples", { ...values, id: null, colour: null, page: page || null });
  return place && el("span", { class: "row end", id: "neighbours" },
    link("previous", previous, "← Previous"), el("a", { id: "place", href: table }, `${number(place)} of ${number(total)}`), link("next", next, "Next →"));
}

addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  if (keyOf(event) === "e") document.querySelector("sample-tokens")?.onKey(event);
  if (keyOf(event) === "n" || keyOf(event) === "p") document.querySelector(keyOf(event) === "n" ? "#next" : "#previous")?.click();
});

export async function sample(values) {
  const { colour: asked, ...selected } = values;
  const found = await api("sample", selected);
  const { stored, row } = found;
  const tokens = tokensOf(found);
  const mode = Object.hasOwn(MODES, asked) ? asked : "logprob";
  const scale = scaleOf(mode, tokens.filter((token) => token.logprob != null));
  const choices = Object.entries(MODES).filter(([each]) => each !== "teacher" || stored.teacher_logprobs).map(([each, text]) =>
    el("a", { href: address("sample", { ...values, colour: each }), "aria-current": each === mode && "true" }, text));
  const figures = Object.entries({ ...stored.reward_parts, ...stored.reward_figures }).map((entry) => tile(...entry));
  const reward = typeof row.reward === "number" ? String(Number(row.reward.toPrecision(6))) : row.reward;
  const key = `${values.run} ${row.id} ${row.crc} ${Boolean(found.pieces)}`;
  return [
    el("div", { class: "row", id: "title" }, el("h1", {}, `${titleOf(row)}, sample ${row.sample}`),
      el("a", { href: address("group", { run: values.run, id: row.id }) }, "Its group"), neighbours(values, found.neighbours)),
    el("div", { class: "tiles", id: "totals" }, tile("reward", reward), figures,
      tile("finish", row.finish), tile("sampled tokens", row.length), tile("last version", row.version)),
    note(found.caveat),
    !found.pieces && stored.text != null && card("Text", textBlock(stored.text)),
    el("div", { class: "card toolbar", id: "toolbar" },
      el("div", { class: "row" }, el("span", { class: "choices" }, choices), el("span", { class: "faint end", id: "scale" }, scale.legend)),
      el("token-readout", { id: "token", class: "faint", "aria-live": "polite", content: key }, HINT)),
    el("sample-tokens", { id: "turns", tabindex: 0, content: { tokens, turns: found.turns, expected: found.expected, scale, key } }),
    card("The row's data", textBlock(found.data)),
  ];
}
