// What the user can do to a message: copy it, edit it, have it answered again, and step between versions.

import { copy } from "./clipboard.js";
import { $, actions, fit, focusInput } from "./dom.js";
import { draftOf, retire, saveDraft } from "./drafts.js";
import { respond } from "./reply.js";
import { change, current, draw, runsOf } from "./state.js";
import * as tree from "./tree.js";

const messageOf = (node) => tree.find(current(), node.closest("article").dataset.id);
const lastQuestion = () => tree.thread(current()).findLast(({ role }) => role === "user");

// Undefined `text` closes the editor.
function setEdit(chat, message, text) {
  if (text === undefined) delete draftOf(chat.id).edits[message.id];
  else draftOf(chat.id).edits[message.id] = text;
  saveDraft(chat.id);
}

export function edit(message) {
  if (!message) return;
  setEdit(current(), message, draftOf(current().id).edits[message.id] ?? message.content);
  draw();
  $("messages").querySelector(`[data-id="${message.id}"] textarea`).focus();
}

let starting = false; // until a request is stored, when its buttons go

async function start(place, options) {
  if (starting || runsOf(current()).length) return false;
  starting = true;
  focusInput();
  await respond(current().id, place, options).finally(() => (starting = false));
  return true;
}

// Asks for another reply to a question. The `omitted` messages stay in the chat, but are no longer sent.
export function answer(question, { omitted = [], thinking } = {}) {
  const place = (chat) => {
    for (const { id } of omitted) tree.find(chat, id).omitted = true;
    return tree.find(chat, question.id);
  };
  if (question) start(place, { thinking });
}

Object.assign(actions, {
  copy: (button) => copy(button, messageOf(button).content),
  edit: (button) => edit(messageOf(button)),
  editLast: () => edit(lastQuestion()),
  cancelEdit(node) {
    setEdit(current(), messageOf(node), undefined);
    draw();
    focusInput();
  },
  leaveOut: (button) => button.closest(".file").remove(),
  async resend(node) {
    const [shown, old, content] = [current(), messageOf(node), node.closest(".editor").querySelector("textarea").value];
    const kept = [...node.closest("article").querySelectorAll("[data-action=leaveOut]")].map(({ dataset }) => dataset.id);
    const files = (old.files ?? []).filter(({ id }) => kept.includes(id));
    if (!content.trim() && !files.length) return;
    if (!(await start((chat) => tree.add(chat, old.parent, { role: "user", content, files })))) return;
    retire(shown.id, { edits: { [old.id]: content } });
    setEdit(shown, old, undefined);
  },
  regenerate: (button) => answer(tree.find(current(), messageOf(button).parent)),
  step: ({ dataset: { to } }) => change(current().id, (chat) => tree.find(chat, to) && tree.show(chat, tree.find(chat, to))),
  restore: () => change(current().id, (chat) => chat.messages.forEach((message) => delete message.omitted)),
});

$("messages").oninput = ({ target }) => {
  setEdit(current(), messageOf(target), target.value);
  fit(target);
};
