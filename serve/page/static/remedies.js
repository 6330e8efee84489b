// The end of a chat that is stuck: what went wrong, and the buttons that lead on.

import { actions, button, el } from "./dom.js";
import { notify } from "./notices.js";
import { NOTES } from "./reply.js";
import { history, isTooLong, oldestTurns } from "./request.js";
import { current, failureOf, runsOf } from "./state.js";
import * as tree from "./tree.js";
import { answer, edit } from "./versions.js";

// The message that the buttons are about: the one whose reply failed, or else the last.
const questionOf = (chat) => tree.find(chat, failureOf(chat)?.question) ?? tree.thread(chat).findLast(({ role }) => role === "user");

export function remedies(chat, last) {
  const [failure, question] = [failureOf(chat), questionOf(chat)];
  if (!question || runsOf(chat).length) return [];
  const alert = (text, ...buttons) => [el("div", { class: "error", role: "alert" }, el("span", {}, text), buttons)];
  const editing = button("editQuestion", "Edit the message");
  const omitting = history(chat, question).some((earlier) => earlier.role === "user" && earlier.id !== question.id) &&
    button("omit", "Leave out the oldest turns");
  if (failure?.alone) return alert(`This message is too long even without earlier turns. ${failure.message}`, editing);
  if (failure) return alert(failure.message, question.refused && editing, isTooLong(failure) && omitting, button("retry", "Retry"));
  if (last.role === "user") return [el("div", { class: "actions" }, button("retry", "Get a reply"))];
  const direct = last.reasoning && button("answerDirectly", "Answer without thinking");
  if (last.note === NOTES.context) return alert("The context filled before the reply ended.", editing, omitting, direct);
  if (last.note === NOTES.limit && !last.content) return alert("The reasoning took all of the token limit.", button("settings", "Change the limit"), direct);
  return [];
}

Object.assign(actions, {
  editQuestion: () => edit(questionOf(current())),
  retry: () => answer(questionOf(current())),
  answerDirectly: () => answer(questionOf(current()), { thinking: "off" }),
  async omit() {
    const [chat, question] = [current(), questionOf(current())];
    const omitted = await oldestTurns(chat, question).catch((error) => notify("action", error.message));
    if (omitted && current().id === chat.id) answer(question, { omitted });
  },
});
