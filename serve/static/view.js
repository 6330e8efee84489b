// Draws the state that app.js holds. Nothing here changes it.

import { $, button, el, patch } from "./dom.js";
import { markdown } from "./markdown.js";

const number = (value) => value.toLocaleString("en-US");

export const titleOf = (chat) => chat.messages[0]?.content.trim().slice(0, 80) || "New chat";

export function drawChats(chats, current) {
  const row = (chat) =>
    el("li", { "data-id": chat.id },
      el("a", { href: `#${chat.id}`, "aria-current": chat === current }, titleOf(chat)),
      button("remove", "×", { "aria-label": `Delete ${titleOf(chat)}` }));
  patch($("chats"), chats.map(row));
}

// `reply` is the message that is streaming into this chat, if any; `error` is why the last one failed.
export function drawMessages(chat, reply, error) {
  const messages = reply ? [...chat.messages, reply] : chat.messages;
  const articles = messages.map((message, index) => {
    const article = el("article", { class: message.role, "data-index": index, "aria-label": message.role });
    if (message.role === "user") {
      const actions = el("div", { class: "actions" }, button("copy", "Copy"), button("edit", "Edit"));
      article.append(el("div", { class: "bubble", dir: "auto" }, message.content), actions);
      return article;
    }
    const actions = [button("copy", "Copy"), index === messages.length - 1 && button("regenerate", "Regenerate")];
    article.append(
      el("details", { hidden: "" }, el("summary"), el("div", { class: "reasoning" })),
      el("div", { class: "answer" }),
      el("div", { class: "actions" }, message !== reply && actions, el("span")),
    );
    drawReply(article, message, message === reply);
    return article;
  });
  if (error) articles.push(el("div", { class: "error", role: "alert" }, el("span", {}, error), button("regenerate", "Retry")));
  else if (messages.at(-1)?.role === "user") articles.push(el("div", { class: "actions" }, button("regenerate", "Get a reply")));

  // Reasoning that the reader opened stays open.
  const opened = $("messages").dataset.chat === chat.id ? $("messages").querySelectorAll("[data-open]") : [];
  for (const { dataset } of opened) setReasoningOpen(articles[dataset.index], dataset.open === "true");
  $("messages").dataset.chat = chat.id;
  $("messages").replaceChildren(...articles);
  $("welcome").hidden = messages.length > 0;
}

export function setReasoningOpen(article, open) {
  const details = article?.querySelector("details");
  if (details) article.dataset.open = details.open = open;
}

// Reasoning is open while it is being written and folds when the answer starts, unless the reader has chosen.
export function drawReply(article, message, streaming, progress) {
  const [details, answer, actions] = article.children;
  const thinking = streaming && !message.content;
  article.setAttribute("aria-busy", streaming);
  details.hidden = !message.reasoning;
  if (!article.dataset.open) details.open = thinking;
  patch(details.firstChild, [new Text(thinking ? "Thinking…" : "Reasoning")]);
  patch(details.lastChild, markdown(message.reasoning ?? ""));
  patch(answer, markdown(message.content));
  const reading = progress && `Reading the prompt: ${number(progress.processed)} of ${number(progress.total)} tokens`;
  actions.lastChild.textContent = streaming ? reading : message.note;
}

export function drawEditor(article, text) {
  const box = el("textarea", { "aria-label": "Edit message", rows: 2, dir: "auto" }, text);
  const warning = el("p", { class: "hint" }, "Sending replaces everything after this message.");
  const row = el("div", { class: "row" }, warning, button("cancelEdit", "Cancel"), button("resend", "Resend", { class: "primary" }));
  article.replaceChildren(el("div", { class: "editor" }, box, row));
  fit(box);
  box.focus();
  box.setSelectionRange(text.length, text.length);
}

export function fit(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

// `health` is the answer of /health: null if there was none, undefined before the first.
export function drawStrip(health, stats = {}) {
  if (health !== undefined) {
    const ready = health?.model_loaded && health.status === "ok";
    const waiting = health?.queue_depth ? `, ${health.queue_depth} waiting` : "";
    $("backend").textContent = ready ? health.backend + waiting : (health?.status ?? "offline");
    $("backend").className = !health ? "down" : ready && !health.fallback_reason ? "up" : "warn";
    $("backend").title = health?.fallback_reason ?? "The back end that runs the model";
  }
  const length = health?.context_length ? ` / ${number(health.context_length)}` : "";
  $("context").textContent = number(stats.context ?? 0) + length;
  $("cached").textContent = number(stats.cached ?? 0);
  $("speed").textContent = stats.speed ? stats.speed.toFixed(stats.speed < 100 ? 1 : 0) : "–";
}

export function notify(text) {
  $("notice").hidden = !text;
  $("notice").firstChild.textContent = text;
}
