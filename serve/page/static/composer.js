// The box in which a message is written, with its attached files.

import { $, actions, button, el, fit, focusInput, patch, setText } from "./dom.js";
import { borrow, draftOf, otherDrafts, retire, saveDraft } from "./drafts.js";
import { attach, chip } from "./files.js";
import { notify } from "./notices.js";
import { respond, stop } from "./reply.js";
import { current, draw, drawers, modelOf, propsOf, runsOf, state } from "./state.js";
import * as tree from "./tree.js";

let shownFiles;
let attaching = Promise.resolve(); // while files are being read; it gives whether all were attached

drawers.push(() => {
  const chat = current();
  const { text, files } = draftOf(chat.id);
  setText($("input"), text);
  const ids = files.map(({ id }) => id).join();
  if (ids !== shownFiles) $("attached").replaceChildren(...files.map((file) => chip(file, "detach")));
  shownFiles = ids;
  patch($("drafts"), otherDrafts(chat.id).map(draftRow));
  $("stop").hidden = !runsOf(chat).length;
  notify("images", unseen(chat, files) || leftOut(chat));
});

function draftRow({ name, text, files, edits }) {
  const start = (text.trim() || files[0]?.name || Object.values(edits)[0] || "").slice(0, 200);
  return el("div", { "data-id": name },
    button("showDraft", el("span", {}, `Unsent: ${start}`), { title: "Put this draft in the box" }),
    button("discardDraft", "×", { "aria-label": `Discard the draft ${start}` }));
}

const draftAt = (pressed) => otherDrafts(current().id).find(({ name }) => name === pressed.parentNode.dataset.id);

const blindTo = (chat, files = []) => propsOf(chat) && !propsOf(chat).modalities?.vision && files.some(({ picture }) => picture);
const unseen = (chat, files) => blindTo(chat, files) && `${modelOf(chat)} cannot see images. Remove them, or choose a model that can.`;
const leftOut = (chat) =>
  tree.thread(chat).some(({ files, omitted }) => !omitted && blindTo(chat, files)) &&
  `${modelOf(chat)} cannot see images, so it answers without those in this chat.`;

$("input").oninput = ({ target }) => {
  saveDraft(current().id, { text: target.value });
  fit(target);
};

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  const { hash } = location;
  notify("action");
  const [, attached] = await Promise.all([state.loading, attaching]);
  if (attached === false || location.hash !== hash) return; // the message stays a draft
  const chat = current();
  const { text: content, files } = draftOf(chat.id);
  if (!content.trim() && !files.length) return;
  if (unseen(chat, files)) {
    notify("images"); // so that it shows again if it was dismissed
    return draw();
  }
  // The stored draft outlives the box until the message itself is stored.
  Object.assign(draftOf(chat.id), { text: "", files: [] });
  setText($("input"), "");
  focusInput();
  const fresh = state.chats.has(chat.id) ? undefined : { ...chat, id: tree.newId() };
  const { id } = fresh ?? chat;
  if (fresh) {
    state.chats.set(id, fresh);
    history.replaceState(null, "", `#${id}`);
  }
  dispatchEvent(new Event("sent"));
  await respond(id, (stored) => tree.add(stored, parentOfNext(stored), { role: "user", content, files }), { fresh });
  retire(chat.id, { text: content, files });
  saveDraft(chat.id);
  draw();
};

// A message that the server refused would spoil every later request, so the next becomes a version of it.
function parentOfNext(chat) {
  const last = tree.thread(chat).at(-1);
  return last?.refused ? last.parent : (last?.id ?? null);
}

function take(given) {
  const [chat, files, faults] = [current(), [...given], []];
  const done = (attaching = attaching.then(async () => {
    for (const file of files) {
      try {
        const attached = await attach(file, modelOf(chat));
        saveDraft(chat.id, { files: [...draftOf(chat.id).files, attached] });
      } catch (error) {
        faults.push(`Could not attach ${file.name}: ${error.message.replace(/\.$/, "")}.`);
      }
    }
    if (faults.length) notify("action", faults.join(" "));
    if (attaching === done) attaching = Promise.resolve();
    draw();
    return !faults.length;
  }));
  notify("action");
}

Object.assign(actions, {
  attach: () => $("files").click(),
  detach({ dataset }) {
    saveDraft(current().id, { files: draftOf(current().id).files.filter(({ id }) => id !== dataset.id) });
    draw();
  },
  showDraft(pressed) {
    if (draftAt(pressed)) borrow(current().id, draftAt(pressed));
    draw();
    focusInput();
  },
  discardDraft(pressed) {
    retire(current().id, draftAt(pressed));
    saveDraft(current().id); // which may have had the same message
    draw();
  },
  stop() {
    stop(current());
    focusInput();
  },
});

$("files").onchange = ({ target }) => {
  take(target.files);
  target.value = "";
};

// Office programs copy text together with an image of it, and the text is what is meant.
$("input").onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  take(files);
};

document.ondragover = (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault());
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  take(event.dataTransfer.files);
};
