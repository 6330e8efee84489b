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

document.addEventListener("click", ({ target }) => {
  const pressed = target.closest("[data-action]");
  if (pressed) actions[pressed.dataset.action](pressed);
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

// On a touch screen, Enter adds a line and the keyboard stays down until it is asked for.
export const touch = matchMedia("(pointer: coarse)");
export const focusInput = () => touch.matches || $("input").focus();

export function notify(text) {
  $("notice").hidden = !text;
  $("notice").firstChild.textContent = text;
}
actions.dismiss = () => notify("");

async function toClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP, as a phone sees it across the room, has no clipboard API.
  const give = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", give, { once: true });
  if (!document.execCommand("copy")) throw new Error("the browser does not allow it");
}

export async function copy(button, text) {
  try {
    await toClipboard(text);
    button.dataset.label ??= button.textContent;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = button.dataset.label), 1500);
  } catch (error) {
    notify(`Could not copy: ${error.message}.`);
  }
}
