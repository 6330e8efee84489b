// The list of chats, which is a drawer on a narrow screen.

import { $, actions, button, el, focusInput, patch } from "./dom.js";
import { deleteDrafts } from "./drafts.js";
import { deleteUnused } from "./files.js";
import { warn } from "./local.js";
import { notify } from "./notices.js";
import { change, current, drawers, forget, state } from "./state.js";
import { exportChat, importChat } from "./transfer.js";
import { titleOf } from "./tree.js";

const STROKED = { ø: "o", ł: "l", đ: "d", æ: "ae", œ: "oe", ς: "σ", "’": "'" }; // which Unicode does not take apart

// Text without its case and accents.
const folded = (text) =>
  text.normalize("NFKD").toUpperCase().toLowerCase().replace(/[\u0300-\u036f]/g, "").replace(/[øłđæœς’]/g, (letter) => STROKED[letter]);

const searchable = new WeakMap(); // by chat, which is replaced whenever it changes

function searchableText(chat) {
  if (!searchable.has(chat)) {
    const texts = chat.messages.flatMap(({ content, files = [] }) => [content, ...files.map(({ name }) => name)]);
    searchable.set(chat, folded([chat.title, ...texts].join("\n")));
  }
  return searchable.get(chat);
}

function drawChats() {
  const words = folded($("search").value).split(/\s+/).filter(Boolean);
  const matches = (chat) => words.every((word) => searchableText(chat).includes(word));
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
  export: (button) => exportChat(chatOf(button)).catch((error) => notify("action", `Could not export: ${error.message}`)),
  import: () => $("import").click(),
  async remove(button) {
    const chat = chatOf(button);
    if (!confirm(`Delete “${titleOf(chat)}”?`)) return;
    if (chat.id === current().id) location.hash = "";
    const files = [...deleteDrafts(chat.id), ...chat.messages.flatMap((message) => message.files ?? [])];
    await forget(chat.id);
    await deleteUnused(files).catch((error) => warn("files", error));
  },
});

$("import").onchange = async ({ target }) => {
  const [files, faults] = [[...target.files], []];
  target.value = "";
  for (const file of files) {
    try {
      history.pushState(null, "", `#${await importChat(file)}`);
    } catch (error) {
      faults.push(`Could not import ${file.name}: ${error.message}.`);
    }
  }
  dispatchEvent(new Event("hashchange")); // now, since it ends the last notice
  notify("action", faults.join(" "));
};

export function showMenu(shown) {
  const closes = !shown && document.body.classList.contains("menu");
  document.body.classList.toggle("menu", shown);
  document.querySelector("main").inert = shown;
  $("menu").setAttribute("aria-expanded", shown);
  if (shown || closes) $(shown ? "new" : "menu").focus();
  if (!shown) focusInput();
}

$("menu").onclick = () => showMenu(true);
document.addEventListener("click", ({ target }) => target.closest("#chats a, #scrim, #new") && showMenu(false));
// A wider screen has no drawer, and no scrim with which to close it. style.css has this width too.
matchMedia("(max-width: 48rem)").onchange = () => document.body.classList.contains("menu") && showMenu(false);
