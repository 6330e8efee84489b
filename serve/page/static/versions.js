// What the user can do to a message: copy it, edit it, have it answered again, and step between versions.

import { $, actions, copy, fit, focusInput } from "./dom.js";
import { draftOf, saveDraft } from "./drafts.js";
import { respond } from "./reply.js";
import { change, current, draw, runsOf, state } from "./state.js";
import * as tree from "./tree.js";

const messageOf = (node) => tree.find(current(), node.closest("article").dataset.id);
const lastQuestion = () => tree.thread(current()).findLast(({ role }) => role === "user");

// Undefined `text` closes the editor.
function setEdit(chat, message, text) {
  if (text === undefined) delete draftOf(chat.id).edits[message.id];
  else draftOf(chat.id).edits[message.id] = text;
  saveDraft(chat.id);
}

function edit(message) {
  if (!message) return;
  setEdit(current(), message, draftOf(current().id).edits[message.id] ?? message.content);
  draw();
  $("messages").querySelector(`[data-id="${message.id}"] textarea`).focus();
}

let starting = false; // until a request is stored, when its buttons go

async function answer(place) {
  if (starting || runsOf(current()).length) return false;
  starting = true;
  focusInput();
  await respond(current().id, place).finally(() => (starting = false));
  return true;
}

const answerAgain = (question) => question && answer((chat) => tree.find(chat, question.id));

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
    if (await answer((chat) => tree.add(chat, old.parent, { role: "user", content, files }))) setEdit(shown, old, undefined);
  },
  regenerate: (button) => answerAgain(tree.find(current(), messageOf(button).parent)),
  retry: () => answerAgain(lastQuestion()),
  step({ dataset: { to } }) {
    state.failures.delete(current().id);
    change(current().id, (chat) => tree.find(chat, to) && tree.show(chat, tree.find(chat, to)));
  },
  // Leaves out the older half of the turns. They stay in the chat.
  omit: () =>
    answer((chat) => {
      const sent = tree.thread(chat).filter(({ omitted }) => !omitted);
      const questions = sent.filter(({ role }) => role === "user");
      for (const message of sent.slice(0, sent.indexOf(questions[questions.length >> 1]))) message.omitted = true;
      return questions.at(-1);
    }),
  restore: () => change(current().id, (chat) => chat.messages.forEach((message) => delete message.omitted)),
});

$("messages").oninput = ({ target }) => {
  setEdit(current(), messageOf(target), target.value);
  fit(target);
};
