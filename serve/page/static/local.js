// Small values in the browser's local storage, which can be written even while the page closes.
//
//   hybrid.settings       {version, system, thinking, theme, model, sampling: {temperature?, ...}}
//   hybrid.draft.CHAT.ID  {version, text, files, edits: {MESSAGE: text}, updated?}: typed, and not sent. ID is optional
//   hybrid.own.CHAT       {version, name}, in session storage: the draft that this tab writes
//   hybrid.retired        {version, chat, gone}: written and at once erased, to tell other tabs; see drafts.js
//   hybrid.reply.ID       {version, chat, reply}: a reply whose tab closed, until another stores it
//   hybrid.chat.ID        {version, id, updated, system, messages}: a chat of version 1, until it is migrated
//   hybrid.key            the API key: for this tab only, unless the user asks for it to be remembered

import { notify } from "./notices.js";

const VERSION = 1;

// Says that something could not be stored, until `notify(cause)` ends that.
export const warn = (cause, error) =>
  notify(cause, `The browser's storage is full or off (${error?.name}), so changes last only until this tab closes. Export what you need.`);

// Storage can be full or switched off. The page then goes on, and says that it is not saving.
export function storing(work, cause = "storage") {
  try {
    const result = work();
    notify(cause);
    return result;
  } catch (error) {
    warn(cause, error);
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

// Gives true if it was stored.
export const write = (name, value, storage = "localStorage") =>
  storing(() => window[storage].setItem(name, JSON.stringify({ ...value, version: VERSION })) ?? true, name);
export const erase = (name, storage = "localStorage") => storing(() => window[storage].removeItem(name), name);
export const names = (prefix, storage = "localStorage") =>
  storing(() => Object.keys(window[storage]).filter((name) => name.startsWith(prefix))) ?? [];
