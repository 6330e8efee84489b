// The list of chats, which is a drawer on a narrow screen.

import { $, actions, button, el, focusInput, notify, patch } from "./dom.js";
import { draftOf, saveDraft } from "./drafts.js";
import { discard } from "./files.js";
import { change, current, drawers, forget, state } from "./state.js";
import { exportChat, importChat } from "./transfer.js";
import { titleOf } from "./tree.js";

function drawChats() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const texts = (chat) => [chat.title ?? "", ...chat.messages.flatMap((m) => [m.content, ...(m.files ?? []).map((f) => f.name)])];
  const matches = (chat) => words.every((word) => texts(chat).some((text) => text.toLowerCase().includes(word)));
  const shown = current().id;
  const row = (chat) => {
    const title = titleOf(chat);
    const tool = (action, mark, verb) => button(action, mark, { "aria-label": `${verb} ${title}`, title: verb });
    return el("li", { "data-id": chat.id },
      el("a", { href: `#${chat.id}`, "aria-current": chat.id === shown }, title),
      tool("rename", "✎", "Rename"), tool("export", "↓", "Export"), tool("remove", "×", "Delete"));
  };
  const rows = [...state.chats.values()].filter(matches).sort((a, b) => b.updated - a.updated).map(row);
  patch($("chats"), rows.length || !words.length ? rows : [el("li", { class: "hint" }, "No chat has these words.")]);
}
drawers.push(drawChats);
$("search").oninput = drawChats;

const chatOf = (button) => state.chats.get(button.parentNode.dataset.id);

Object.assign(actions, {
  newChat: () => (location.hash = ""),
  rename(button) {
    const chat = chatOf(button);
    const title = prompt("Name this chat", titleOf(chat));
    if (title !== null) change(chat.id, (stored) => (stored.title = title.trim()));
  },
  export: (button) => exportChat(chatOf(button)).catch((error) => notify(`Could not export: ${error.message}`)),
  import: () => $("import").click(),
  async remove(button) {
    const chat = chatOf(button);
    if (!confirm(`Delete “${titleOf(chat)}”?`)) return;
    if (chat.id === current().id) location.hash = "";
    const files = [draftOf(chat.id), ...chat.messages].flatMap((holder) => holder.files ?? []);
    saveDraft(chat.id, { text: "", files: [], edits: {} });
    await forget(chat.id);
    discard(files);
  },
});

$("import").onchange = async ({ target }) => {
  const [files, faults] = [[...target.files], []];
  target.value = "";
  for (const file of files)
    await importChat(file).then((id) => (location.hash = id), (error) => faults.push(`Could not import ${file.name}: ${error.message}.`));
  notify(faults.join(" "));
  showMenu(false);
};

export function showMenu(shown) {
  document.body.classList.toggle("menu", shown);
  document.querySelector("main").inert = shown;
  $("menu").setAttribute("aria-expanded", shown);
  if (shown) $("new").focus();
  else focusInput();
}

$("menu").onclick = () => showMenu(true);
document.addEventListener("click", ({ target }) => target.closest("#chats a, #scrim, #new") && showMenu(false));
// A wider screen has no drawer, and no scrim with which to close it. style.css has this width too.
matchMedia("(max-width: 48rem)").onchange = () => document.body.classList.contains("menu") && showMenu(false);
