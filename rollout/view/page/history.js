// What Back and Forward return to: the scroll position, the focus, and what was typed.
const main = document.querySelector("main");
const remembered = new Map(); // by entry of the history
const fields = () => main.querySelectorAll("input[name]");
let entry = null;

function pathTo(node) {
  return node === main ? [] : [...pathTo(node.parentNode), node.id || [...node.parentNode.children].indexOf(node)];
}

// Note how the entry that is being left looks. Returns the same of the present one, if it is known.
export function leave() {
  const focus = main.contains(document.activeElement) && pathTo(document.activeElement);
  // What has just been applied belongs to the entry that follows.
  const next = new URLSearchParams(location.hash.split("?")[1]);
  const own = (field) => (field.value === (next.get(field.name) ?? "") ? field.defaultValue : field.value);
  const typed = Object.fromEntries([...fields()].map((field) => [field.name, own(field)]));
  if (entry) remembered.set(entry, { top: scrollY, focus, typed });
  if (!history.state) history.replaceState(Math.random(), "");
  entry = history.state;
  return remembered.get(entry);
}

export function restore({ top, focus, typed }) {
  for (const field of fields()) field.value = typed[field.name] ?? field.value;
  const child = (node, step) => [...(node?.children ?? [])].find((each, k) => step === each.id || step === k);
  if (focus) focus.reduce(child, main)?.focus({ preventScroll: true });
  scrollTo(0, top);
}

history.scrollRestoration = "manual";
