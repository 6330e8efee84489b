// The page's only ways of making content. Strings become text nodes: nothing is ever parsed as HTML.

export const $ = (id) => document.getElementById(id);

export function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

// A click on a button runs the entry of its name. Each module adds its own.
export const actions = { close: (button) => button.closest("dialog").close() };

export const button = (action, label, attributes = {}) =>
  el("button", { type: "button", "data-action": action, ...attributes }, label);

// The second click of a double click counts only for stepping: any other button has just moved under it.
document.addEventListener("click", ({ target, detail: clicks }) => {
  const pressed = target.closest("[data-action]");
  if (!pressed || (clicks === 2 && pressed.dataset.action !== "step")) return;
  dispatchEvent(new CustomEvent("action", { detail: pressed.dataset.action }));
  keepingFocus(() => actions[pressed.dataset.action](pressed));
});

// Gives `parent` these children after its first `kept`, while touching as little as it can, so that a
// selection, the focus and a code block's scroll position survive a stream.
export function patch(parent, children, kept = 0) {
  const present = [...parent.childNodes].slice(kept);
  children.forEach((next, index) => {
    const old = present[index];
    if (!old) parent.append(next);
    else if (old.isEqualNode(next)) return;
    else if (old.dataset?.label === next.textContent && old.dataset.action === next.dataset?.action) return; // see `copy`
    else if (old instanceof Text && next instanceof Text && next.data.startsWith(old.data))
      old.appendData(next.data.slice(old.length));
    else if (old.cloneNode().isEqualNode(next.cloneNode())) patch(old, [...next.childNodes]);
    else old.replaceWith(next);
  });
  for (const old of present.slice(children.length)) old.remove();
}

// Makes these very nodes the children of `parent`, and moves none that is in its place.
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const old of [...parent.children]) if (!wanted.has(old)) old.remove();
  nodes.forEach((node, index) => parent.children[index] === node || parent.insertBefore(node, parent.children[index] ?? null));
}

export const number = (value) => value.toLocaleString("en-US");

export function fit(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export function setText(textarea, text) {
  const old = textarea.value;
  textarea.value = text; // the same text leaves the caret where it is
  if (textarea.value !== old || !textarea.style.height) fit(textarea);
}

// On a touch screen, Enter adds a line and the keyboard stays down until it is asked for.
export const touch = matchMedia("(pointer: coarse)");
export const focusInput = () => touch.matches || $("input").focus();

const LISTS = "#chats, #messages, #attached, #drafts, #notice";
const FOCUSABLE = ":is(a, button:enabled)";

// Runs `work`. If that removes the focused element, the focus goes to the one that took its place.
export function keepingFocus(work) {
  const focused = document.activeElement;
  const list = focused?.closest(LISTS);
  const index = [...(list?.children ?? [])].findIndex((row) => row.contains(focused));
  const id = list?.children[index]?.dataset.id;
  work();
  if (!list || document.activeElement !== document.body) return;
  const rows = [...list.children];
  const row = rows.find(({ dataset }) => id && dataset.id === id) ?? rows[index] ?? rows.at(-1);
  const candidates = [...(row?.querySelectorAll(FOCUSABLE) ?? [])];
  const alike = candidates.filter(({ dataset }) => dataset.action === focused.dataset.action);
  const fallback = $(list.id === "chats" ? "new" : touch.matches ? "scroller" : "input");
  // Each in turn, since a row shows its buttons only while it has the focus.
  for (const next of [candidates[0] ?? fallback, alike.find(({ ariaLabel }) => ariaLabel === focused.ariaLabel) ?? alike[0]])
    next?.focus({ preventScroll: true });
}
