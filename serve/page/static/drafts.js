// Keeps what is typed and not yet sent, for each chat. A tab prefers its own draft to that of another tab.

import * as local from "./local.js";

const STORAGES = ["sessionStorage", "localStorage"];
const held = new Map();
const name = (id) => `hybrid.draft.${id}`;

export function draftOf(id) {
  if (!held.has(id)) {
    const stored = STORAGES.map((storage) => local.read(name(id), storage)).find(Boolean);
    held.set(id, stored ?? { text: "", files: [], edits: {} });
  }
  return held.get(id);
}

export function saveDraft(id, changes = {}) {
  const draft = Object.assign(draftOf(id), changes);
  const empty = !draft.text && !draft.files.length && !Object.keys(draft.edits).length;
  for (const storage of STORAGES) empty ? local.erase(name(id), storage) : local.write(name(id), draft, storage);
}
