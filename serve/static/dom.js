// The page's only ways of making content. Strings become text nodes: nothing is ever parsed as HTML.

export const $ = (id) => document.getElementById(id);

export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

// A click on one of these runs the entry of that name in app.js's `actions`.
export const button = (action, label, attributes = {}) =>
  el("button", { type: "button", "data-action": action, ...attributes }, label);

// Gives `parent` these children while touching as little as it can, so that a selection, the focus and a
// code block's scroll position survive a stream.
export function patch(parent, children) {
  const present = [...parent.childNodes];
  children.forEach((next, index) => {
    const old = present[index];
    if (!old) parent.append(next);
    else if (old.isEqualNode(next)) return;
    else if (old instanceof Text && next instanceof Text && next.data.startsWith(old.data))
      old.appendData(next.data.slice(old.length));
    else if (old.cloneNode().isEqualNode(next.cloneNode())) patch(old, [...next.childNodes]);
    else old.replaceWith(next);
  });
  for (const old of present.slice(children.length)) old.remove();
}

export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP, as a phone sees it across the room, has no clipboard API.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  if (!document.execCommand("copy")) throw new Error("the browser does not allow it");
}
