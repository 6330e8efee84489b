// Keeps what is typed and not yet sent. A chat has any number of drafts, each {text, files, edits}.
//
// A tab holds one draft of each chat: its own, or else the newest, which it only borrows. It writes only to
// its own, so its first change to a borrowed draft replaces that by a copy. If the author's tab is still open,
// it then stores its draft again. Only `retire` takes a draft from its author.

import * as local from "./local.js";
import { draw } from "./state.js";
import { newId } from "./tree.js";

const DRAFT = "hybrid.draft.";
const OWN = "hybrid.own.";
const RETIRED = "hybrid.retired";

const held = new Map(); // by the chat's id: a draft, with its `name` in storage and whether it is the tab's `own`

const blank = () => ({ text: "", files: [], edits: {} });
const chatOf = (name) => name.split(".")[2];
const message = ({ text, files }) => JSON.stringify([text, files.map(({ id }) => id)]);
const whole = (draft) => message(draft) + JSON.stringify(draft.edits);

// The stored drafts of one chat, or of all, newest first.
function stored(id) {
  const names = local.names(DRAFT).filter((name) => !id || chatOf(name) === id);
  const drafts = names.map((name) => ({ ...local.read(name), name })).filter(({ files }) => files);
  return drafts.sort((a, b) => (b.updated ?? 0) - (a.updated ?? 0));
}

// Gives whether it could.
function store({ name, text, files, edits }) {
  if (whole({ text, files, edits }) !== whole(blank())) return local.write(name, { text, files, edits, updated: Date.now() });
  local.erase(name);
  return true;
}

export function draftOf(id) {
  if (!held.has(id)) {
    const drafts = stored(id);
    const own = drafts.find(({ name }) => name === local.read(OWN + id, "sessionStorage")?.name);
    held.set(id, own ? { ...own, own: true } : (drafts[0] ?? blank()));
  }
  return held.get(id);
}

export function saveDraft(id, changes = {}) {
  const draft = Object.assign(draftOf(id), changes);
  const borrowed = !draft.own && draft.name;
  if (!draft.own) {
    Object.assign(draft, { name: `${DRAFT}${id}.${newId()}`, own: true });
    local.write(OWN + id, { name: draft.name }, "sessionStorage");
  }
  if (store(draft) && borrowed) local.erase(borrowed);
}

// The chat's drafts besides the one that this tab holds.
export const otherDrafts = (id) => stored(id).filter((other) => other.name !== draftOf(id).name && whole(other) !== whole(draftOf(id)));

// Holds another of the chat's drafts. The present one stays stored.
export function borrow(id, draft) {
  held.set(id, draft);
  local.erase(OWN + id, "sessionStorage");
}

// Takes a message or edits, which have been sent or discarded, out of every stored draft and every other tab.
export function retire(id, parts) {
  const gone = { ...blank(), ...parts };
  local.write(RETIRED, { chat: id, gone });
  local.erase(RETIRED);
  for (const draft of stored(id)) if (subtract(draft, gone)) store(draft);
}

// Gives whether that changed the draft.
function subtract(draft, gone) {
  const before = whole(draft);
  if (message(draft) === message(gone)) Object.assign(draft, { text: "", files: [] });
  for (const [id, text] of Object.entries(gone.edits)) if (draft.edits[id] === text) delete draft.edits[id];
  return whole(draft) !== before;
}

// Discards all of a chat's drafts, and gives their files.
export function deleteDrafts(id) {
  const drafts = [draftOf(id), ...stored(id)];
  for (const draft of drafts) retire(id, draft);
  borrow(id, blank());
  return drafts.flatMap(({ files }) => files);
}

export const draftedFiles = () => [...held.values(), ...stored()].flatMap(({ files }) => files);

addEventListener("storage", ({ key, newValue }) => {
  if (key === RETIRED && newValue) {
    const { chat, gone } = JSON.parse(newValue);
    if (held.has(chat) && subtract(held.get(chat), gone) && held.get(chat).own) saveDraft(chat);
  } else if (key?.startsWith(DRAFT)) {
    const [id, now] = [chatOf(key), { ...blank(), ...local.read(key), name: key }];
    const draft = held.get(id)?.name === key && held.get(id);
    if (draft && !draft.own) held.set(id, now);
    else if (draft && whole(draft) !== whole(now)) saveDraft(id, { own: false, name: undefined });
  } else return;
  draw();
});

// The tab guards its own drafts in every chat, not only in the one on screen.
for (const name of local.names(OWN, "sessionStorage")) draftOf(chatOf(name));

// Version 0.1 kept a tab's own draft in session storage, and only the latest of all tabs' in local storage.
for (const name of local.names(DRAFT, "sessionStorage")) {
  const old = local.read(name, "sessionStorage");
  if (old && whole(old) !== whole(draftOf(chatOf(name)))) saveDraft(chatOf(name), { ...old, own: false, name: undefined });
  local.erase(name, "sessionStorage");
}
