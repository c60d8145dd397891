// Building and updating the page. Strings only ever become text nodes, so a model's markup stays text.

// `on…` attributes are handlers. A `content` attribute is the input of an element that draws itself.
export function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  node.handlers = {};
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node[name] = node.handlers[name] = value;
    else if (name === "content") node.content = value;
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

// Make `old` look like `fresh`, and keep its nodes. They hold the focus, the selection, the scroll
// positions and what has been typed. So a handler must reach nodes through its event.
export function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) return old.data !== fresh.data && (old.data = fresh.data);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (value === old.getAttribute(name) || name === "open") continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
    if (["value", "checked", "selected"].includes(name)) old[name] = name === "value" ? value ?? "" : value !== null;
  }
  for (const name in { ...old.handlers, ...fresh.handlers }) old[name] = fresh.handlers[name] ?? null;
  old.handlers = fresh.handlers;
  if (fresh.draw) return old.draw(fresh.content);
  patchChildren(old, [...fresh.childNodes]);
}

// A child with an id stays in place when others come or go before it.
export function patchChildren(parent, children) {
  const ids = new Set(children.map((child) => child.id).filter(Boolean));
  children.forEach((child, place) => {
    const isKept = child.id && [...parent.children].some((each) => each.id === child.id);
    while (isKept && parent.childNodes[place].id !== child.id) parent.childNodes[place].remove();
    const old = parent.childNodes[place];
    if (!old || (!isKept && ids.has(old.id))) parent.insertBefore(child, old ?? null);
    else patch(old, child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// A letter in either case, or a key's name.
export const keyOf = ({ key }) => (key.length === 1 ? key.toLowerCase() : key);
