// A chat is a tree of messages, so that an edit or a regeneration adds a version and replaces nothing.
//
//   chat      {version, id, updated, title?, system, thinking?, model?, messages}
//   message   {id, parent, rank, role, content, files?, reasoning?, model?, note?, stats?, live?, refused?, omitted?}
//
// Messages with one `parent` are versions of each other, and the one of highest `rank` is shown. `live` is when
// a tab last said that it is still writing a reply.

export const VERSION = 2;
const SILENCE_MS = 30_000; // after which a reply's tab is taken to be gone

export const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
export const newChat = (fields) => ({ id: newId(), updated: Date.now(), system: "", ...fields, version: VERSION, messages: [] });

export const find = (chat, id) => chat.messages.find((message) => message.id === id);
export const children = (chat, parent) => chat.messages.filter((message) => message.parent === parent);
export const isLive = (message) => Date.now() - message.live < SILENCE_MS;

export function titleOf(chat) {
  const [first] = thread(chat);
  return chat.title || first?.content.trim().slice(0, 80) || first?.files?.[0]?.name || "New chat";
}

// The messages that are shown, in order: all, or those after one.
export function thread(chat, after = null) {
  const best = new Map();
  for (const message of chat.messages)
    if (!(best.get(message.parent)?.rank > message.rank)) best.set(message.parent, message);
  const shown = [];
  for (let next = best.get(after); next; next = best.get(next.id)) shown.push(next);
  return shown;
}

// The messages that lead up to one, in order.
export function before(chat, id) {
  const earlier = [];
  for (let at = find(chat, find(chat, id).parent); at; at = find(chat, at.parent)) earlier.unshift(at);
  return earlier;
}

export function show(chat, message) {
  message.rank = 1 + Math.max(0, ...children(chat, message.parent).map(({ rank }) => rank ?? 0));
  return message;
}

export function add(chat, parent, fields) {
  chat.messages.push({ id: newId(), ...fields, parent });
  return show(chat, chat.messages.at(-1));
}

// Takes one message out, so that its other versions show again. What followed it goes to the end of those.
export function remove(chat, message) {
  chat.messages = chat.messages.filter((other) => other !== message);
  const parent = thread(chat, message.parent).at(-1)?.id ?? message.parent;
  for (const child of children(chat, message.id)) child.parent = parent;
}

// Adds a list of messages from the start, sharing those that the chat already has.
export function graft(chat, messages) {
  let parent = null;
  for (const message of messages) {
    const same = children(chat, parent).find(({ role, content }) => role === message.role && content === message.content);
    parent = (same ?? add(chat, parent, message)).id;
  }
}
