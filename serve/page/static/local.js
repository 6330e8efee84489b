// Small values in the browser's local storage, which can be written even while the page closes.
//
//   hybrid.settings   {version, system, thinking, theme, model, sampling: {temperature?, ...}}
//   hybrid.draft.ID   {version, text, files, edits: {MESSAGE: text}}: what is typed in a chat, and not sent
//   hybrid.reply.ID   {version, chat, reply}: a reply whose tab closed, until another stores it
//   hybrid.chat.ID    {version, id, updated, system, messages}: a chat of version 1, until it is migrated
//   hybrid.key        the API key: for this tab only, unless the user asks for it to be remembered

import { notify } from "./dom.js";

const VERSION = 1;

export const warn = (error) =>
  notify(`The browser's storage is full or off (${error?.name}), so changes last only until this tab closes. Export what you need.`);

// Storage can be full or switched off. The page then goes on, and says that it is not saving.
export function storing(work) {
  try {
    return work();
  } catch (error) {
    warn(error);
  }
}

// Null for what is absent, damaged or of another version. Such an entry is left as it is.
export function read(name, storage = "localStorage") {
  try {
    const value = JSON.parse(window[storage].getItem(name));
    return value?.version === VERSION ? value : null;
  } catch {
    return null;
  }
}

export const write = (name, value, storage = "localStorage") =>
  storing(() => window[storage].setItem(name, JSON.stringify({ ...value, version: VERSION })));
export const erase = (name, storage = "localStorage") => storing(() => window[storage].removeItem(name));
export const names = (prefix) => storing(() => Object.keys(localStorage).filter((name) => name.startsWith(prefix))) ?? [];
