// Draws the messages of the chat on screen. Each keeps its element, so that drawing disturbs no reader.

import { $, arrange, button, el, number, patch, setText } from "./dom.js";
import { draftOf } from "./drafts.js";
import { chip } from "./files.js";
import { Markdown } from "./markdown.js";
import { remedies } from "./remedies.js";
import { streamDrawers } from "./reply.js";
import { current, drawers, runsOf, state } from "./state.js";
import { children, isLive, thread } from "./tree.js";

const views = new Map(); // by the message's id: {article, draw}
const ending = el("div");
let shownChat;

drawers.push(() => {
  const chat = current();
  if (chat.id !== shownChat) views.clear();
  shownChat = chat.id;
  const messages = thread(chat);
  for (const message of messages)
    if (!views.has(message.id)) views.set(message.id, message.role === "assistant" ? replyView(message) : questionView(message));
  arrange($("messages"), [...messages.map(({ id }) => views.get(id).article), ending]);
  for (const message of messages) {
    views.get(message.id).article.classList.toggle("omitted", Boolean(message.omitted));
    views.get(message.id).draw(chat, message);
  }
  patch(ending, remedies(chat, messages.at(-1)));
  $("welcome").hidden = messages.length > 0 || Boolean(state.loading);
  document.body.classList.toggle("running", runsOf(chat).length > 0);
});

streamDrawers.push((run) => views.get(run.reply.id)?.draw());

const articleFor = ({ id, role }, ...parts) => el("article", { class: role, "data-id": id, "aria-label": role }, ...parts);

function stepper(chat, message) {
  const versions = children(chat, message.parent);
  const index = versions.findIndex(({ id }) => id === message.id);
  const step = (to, mark, label) =>
    button("step", mark, { "aria-label": label, ...(versions[to] ? { "data-to": versions[to].id } : { disabled: "" }) });
  if (versions.length < 2) return [];
  const position = el("span", { class: "version" }, `${index + 1} / ${versions.length}`);
  return [step(index - 1, "‹", "Previous version"), position, step(index + 1, "›", "Next version")];
}

function questionView(message) {
  const files = el("div", { class: "files" }, (message.files ?? []).map((file) => chip(file)));
  const [bubble, row] = [el("div", { class: "bubble", dir: "auto" }, message.content), el("div", { class: "actions" })];
  const box = el("textarea", { "aria-label": "Edit message", rows: 2, dir: "auto" });
  const hint = el("p", { class: "hint" }, "The present version is kept.");
  const editor = el("div", { class: "editor" }, box,
    el("div", { class: "row" }, hint, button("cancelEdit", "Cancel"), button("resend", "Resend", { class: "primary" })));
  const [article, kept] = [articleFor(message), el("div", { class: "files" })];

  function draw(chat, message) {
    const edit = draftOf(chat.id).edits[message.id];
    const opens = edit !== undefined && !editor.parentNode;
    arrange(article, edit === undefined ? [files, bubble, row] : [kept, editor]);
    if (opens) kept.replaceChildren(...(message.files ?? []).map((file) => chip(file, "leaveOut")));
    if (edit !== undefined) setText(box, edit);
    const buttons = [button("copy", "Copy"), message.role === "user" && button("edit", "Edit"), ...stepper(chat, message)];
    if (message.omitted) buttons.push(el("span", {}, "Not sent to the model"), button("restore", "Send again"));
    patch(row, buttons.filter(Boolean));
  }
  return { article, draw };
}

// Reasoning is open while it is being written and folds when the answer starts, unless the reader has chosen.
function replyView(message) {
  const [reasoning, answer] = ["reasoning", "answer"].map((name) => new Markdown(el("div", { class: name })));
  const [summary, row] = [el("summary"), el("div", { class: "actions" })];
  const details = el("details", {}, summary, reasoning.node);
  const article = articleFor(message, details, answer.node, row);
  let chat, chosen;
  summary.onclick = (event) => {
    event.preventDefault();
    chosen = !details.open;
    draw();
  };

  function draw(...latest) {
    if (latest.length) [chat, message] = latest;
    const run = state.runs.get(message.id);
    const [reply, busy] = [run?.reply ?? message, Boolean(run) || isLive(message)];
    const thinking = busy && !reply.content;
    article.setAttribute("aria-busy", busy);
    details.hidden = !reply.reasoning;
    details.open = chosen ?? thinking;
    patch(summary, [new Text(thinking ? "Thinking…" : "Reasoning")]);
    reasoning.show(reply.reasoning ?? "", details.open);
    answer.show(reply.content);
    const note = el("span", { class: "note" }, reply.note ?? (reply.live && "Interrupted"));
    const author = el("span", { class: "author" }, reply.model);
    const buttons = busy ? [] : [button("copy", "Copy"), button("regenerate", "Regenerate")];
    patch(row, [...buttons, ...stepper(chat, message), ...(busy ? activity(run) : [author, note])]);
  }
  return { article, draw };
}

function activity(run) {
  const say = (text) => el("span", { role: "status" }, text);
  if (!run) return [say("Being written in another tab")];
  if (run.phase === "following") return [say("Waiting for the reply before it")];
  if (run.phase === "queued") return [say(state.health?.queue_depth ? "Waiting in the server's queue" : "Waiting for the model")];
  if (!run.progress) return [];
  const { processed, total } = run.progress;
  const bar = el("progress", { value: processed, max: total, "aria-label": "Prompt" });
  return [el("span", {}, `Reading the prompt: ${number(processed)} of ${number(total)} tokens`), bar];
}
