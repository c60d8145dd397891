// A sample's turns, token by token. Its content is { tokens, turns, expected, scale, key }, and a
// new `key` says that the tokens have changed.
import { el, keyOf } from "./dom.js";
import { card, isolated, number, textBlock } from "./parts.js";

const TURNS = { prompt: "Prompt", model: "Model", environment: "Environment (not trained)" };
const BLOCK = 400; // tokens, at least, that are laid out together. Those out of sight are not.
const MOVES = { ArrowRight: 1, ArrowLeft: -1, ArrowDown: 20, ArrowUp: -20, End: Infinity, Home: -Infinity };
export const HINT = "Point at a token, or use the arrow keys in the text. E jumps to the most extreme token, and then to the next.";

// A line break has no width to colour, so it gets a mark, which is not copied with the text.
function spanOf({ text }, place) {
  const span = Object.assign(document.createElement("span"), { place });
  text.split("\n").forEach((line, k) => span.append(...(k ? [document.createElement("i"), `\n${line}`] : line ? [line] : [])));
  return span;
}

function turnOf({ kind, start, end, calls }, spans) {
  const blocks = [el("div")];
  let count = 0;
  for (const span of spans.slice(start, end)) {
    blocks.at(-1).append(span);
    if (++count > 4 * BLOCK || (count > BLOCK && span.textContent.endsWith("\n"))) {
      blocks.push(el("div"));
      count = 0;
    }
  }
  return el("section", { class: `card turn ${kind}` }, el("h2", {}, `${TURNS[kind]}, ${number(end - start)} tokens`),
    el("div", { class: "tokens" }, blocks), calls.map((call) => el("pre", { class: "call" }, `→ ${call.name} ${call.arguments}`)));
}

function describe({ id, text, logprob, version, trainer, teacher }, place) {
  const other = (name, value) => value != null && `${name} ${number(value)} (gap ${number(value - logprob)})`;
  const values = logprob == null ? ["not trained"] : [
    `sampler ${number(logprob)} (${number(100 * Math.exp(logprob))}%)`, other("trainer", trainer), other("teacher", teacher), `version ${version}`];
  const shown = text ? isolated(JSON.stringify(text)) : "part of a character";
  return [`Token ${place}`, shown, `id ${id}`, ...values].filter(Boolean).flatMap((part, k) => (k ? [" · ", part] : [part]));
}

class Tokens extends HTMLElement {
  #spans = null;
  #cursor = 0;
  #drawn = {};
  #jumped = null;

  connectedCallback() {
    this.addEventListener("mousemove", ({ target }) => target.closest("span")?.place != null && this.#point(target.closest("span").place));
    this.addEventListener("keydown", (event) => this.onKey(event));
    this.draw(this.content);
  }

  draw(content) {
    const { tokens, turns, expected, scale, key } = (this.content = content);
    if (key !== this.#drawn.key) {
      this.#spans = tokens.map(spanOf);
      this.#cursor = turns[0].end - 1;
      const cards = turns.map((turn) => turnOf(turn, this.#spans));
      const last = turns.findLastIndex((turn) => turn.kind === "model");
      if (expected != null) cards.splice(last, 1, el("div", { class: "beside" }, cards.at(last), card("Expected answer", textBlock(expected))));
      this.replaceChildren(...cards);
    } else if (scale.mode === this.#drawn.mode) return;
    this.#drawn = { key, mode: scale.mode };
    tokens.forEach((token, place) => token.logprob != null && (this.#spans[place].style.background = scale.colourOf(token)));
  }

  #point(place) {
    this.#spans[this.#cursor]?.classList.remove("cursor");
    this.#cursor = Math.max(0, Math.min(place, this.#spans.length - 1));
    this.#spans[this.#cursor].classList.add("cursor");
    document.querySelector("#token").replaceChildren(...describe(this.content.tokens[this.#cursor], this.#cursor));
  }

  #nextExtreme() {
    const { tokens, scale } = this.content;
    const sizes = tokens.map((token, place) => [place, token.logprob == null ? null : scale.sizeOf(token)]).filter(([, size]) => size != null);
    const order = sizes.sort((a, b) => (b[1] > a[1]) - (b[1] < a[1])).map(([place]) => place);
    const isGoingOn = this.#jumped?.place === this.#cursor && this.#jumped.mode === scale.mode;
    const place = order[isGoingOn ? (order.indexOf(this.#cursor) + 1) % order.length : 0] ?? this.#cursor;
    this.#jumped = { place, mode: scale.mode };
    return place;
  }

  onKey(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || !(event.key in MOVES || keyOf(event) === "e") || !this.#spans.length) return;
    event.preventDefault();
    event.stopPropagation();
    this.#point(keyOf(event) === "e" ? this.#nextExtreme() : this.#cursor + MOVES[event.key]);
    this.focus({ preventScroll: true });
    this.#spans[this.#cursor].scrollIntoView({ block: "center" });
  }
}
customElements.define("sample-tokens", Tokens);

// The line that says which token is meant. `Tokens` writes it, so a redraw leaves it alone.
customElements.define("token-readout", class extends HTMLElement {
  draw(key) {
    if (key !== this.content) this.replaceChildren(HINT);
    this.content = key;
  }
});
