import { COLOURS, address, api, card, el, note, number, tile } from "./parts.js";

const MODES = { logprob: "Log-probability", version: "Version", mask: "Loss mask", gap: "Gap to the trainer" };
const TURNS = { prompt: "Prompt", model: "Model", environment: "Environment (not trained)" };
const BLOCK = 400; // tokens, at least, that are laid out together. Those out of sight are not.

function tokensOf({ stored, pieces }) {
  const start = stored.prompt_ids.length;
  return [...stored.prompt_ids, ...stored.output_ids].map((id, place) => {
    const k = place - start;
    const token = { id, text: pieces ? pieces[place] : `${id} ` };
    if (k < 0 || stored.loss_mask?.[k] === 0) return token;
    const [logprob, trainer] = [stored.logprobs[k], stored.trainer_logprobs?.[k]];
    const version = stored.versions?.[k] ?? stored.weight_version;
    return { ...token, logprob, version, gap: trainer == null ? null : trainer - logprob };
  });
}

// A token's colour, and what the colours mean.
function scale(mode, tokens) {
  const tint = (colour, share) => `color-mix(in srgb, ${colour} ${Math.round(55 * Math.min(share, 1))}%, transparent)`;
  if (mode === "mask") return [() => tint(COLOURS[2], 0.6), "Coloured tokens are trained."];
  if (mode === "version") {
    const versions = [...new Set(tokens.map((token) => token.version).filter(Boolean))];
    return [(token) => tint(COLOURS[versions.indexOf(token.version) % COLOURS.length], 0.7), `Versions: ${versions.join(", ")}`];
  }
  if (mode !== "gap") return [(token) => tint(COLOURS[1], -token.logprob / 6), "The stronger, the less likely."];
  const largest = tokens.reduce((most, token) => Math.max(most, Math.abs(token.gap ?? 0)), 0);
  const legend = tokens.some((token) => token.gap != null) ? `The largest is ${number(largest)}.` : "The trainer's values were not stored: it calls batch.compare for that.";
  return [(token) => tint(COLOURS[3], Math.abs(token.gap ?? 0) / (largest || 1)), legend];
}

function describe({ id, text, logprob, version, gap }, place) {
  const values = logprob == null ? ["not trained"] : [
    `log-probability ${number(logprob)} (${number(100 * Math.exp(logprob))}%)`, `version ${version}`, gap != null && `gap ${number(gap)}`];
  return [`Token ${place}`, JSON.stringify(text), `id ${id}`, ...values].filter(Boolean).join("   ·   ");
}

function turnOf({ kind, start, end, calls }, spans) {
  const blocks = [el("div")];
  for (const span of spans.slice(start, end)) {
    const { childElementCount: count } = blocks.at(-1).appendChild(span).parentNode;
    if (count > 4 * BLOCK || (count > BLOCK && span.textContent.endsWith("\n"))) blocks.push(el("div"));
  }
  return el("section", { class: `card turn ${kind}` }, el("h2", {}, `${TURNS[kind]}, ${number(end - start)} tokens`),
    el("div", { class: "tokens" }, blocks), calls.map((call) => el("pre", { class: "call" }, `→ ${call.name} ${call.arguments}`)));
}

export async function sample({ colour = "logprob", ...values }) {
  const found = await api("sample", values);
  const { stored } = found;
  const tokens = tokensOf(found);
  const [colourOf, legend] = scale(colour, tokens);
  const spans = tokens.map((token, place) => {
    const span = Object.assign(document.createElement("span"), { textContent: token.text, place });
    if (token.logprob != null) span.style.background = colourOf(token);
    return span;
  });
  const readout = el("div", { id: "token", class: "faint", "aria-live": "polite" }, "Point at a token, or focus the text and use the arrow keys.");
  let cursor = stored.prompt_ids.length - 1;
  const point = (place) => {
    spans[cursor]?.classList.remove("cursor");
    cursor = Math.max(0, Math.min(place, spans.length - 1));
    spans[cursor].classList.add("cursor");
    readout.textContent = describe(tokens[cursor], cursor);
  };
  const onkeydown = (event) => {
    const by = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: 20, ArrowUp: -20, End: Infinity, Home: -Infinity }[event.key];
    if (!by || event.altKey) return;
    event.preventDefault();
    point(cursor + by);
    spans[cursor].scrollIntoView({ block: "center" });
  };
  const onmousemove = ({ target }) => target.place != null && point(target.place);
  const choices = Object.entries(MODES).map(([mode, text]) =>
    el("a", { href: address("sample", { ...values, colour: mode }), "aria-current": mode === colour && "true" }, text));
  const figures = Object.entries({ ...stored.reward_parts, ...stored.reward_figures }).map((entry) => tile(...entry));
  return [
    el("div", { class: "row" }, el("h1", {}, `Prompt #${stored.index}, sample ${stored.sample}`, values.step >= 0 && ` at step ${values.step}`),
      el("a", { href: address("group", values) }, "Its group")),
    el("div", { class: "tiles" }, tile("reward", stored.reward), figures, tile("finish", stored.finish_reason),
      tile("sampled tokens", tokens.filter((token) => token.logprob != null).length), tile("last version", stored.weight_version)),
    note(found.missing),
    found.missing && stored.text != null && card("Text", el("pre", {}, stored.text)),
    el("div", { class: "card toolbar" }, el("div", { class: "row" }, el("span", { class: "choices" }, choices), el("span", { class: "faint end" }, legend)), readout),
    el("div", { class: "turns", tabindex: 0, onkeydown, onmousemove }, found.turns.map((turn) => turnOf(turn, spans))),
    card("The row's data", el("pre", {}, found.data)),
  ];
}
