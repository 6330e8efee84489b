// The box in which a message is written, with its attached files.

import { $, actions, fit, focusInput, notify } from "./dom.js";
import { draftOf, saveDraft } from "./drafts.js";
import { attach, chip, discard } from "./files.js";
import { respond, stop } from "./reply.js";
import { current, draw, drawers, modelOf, runsOf, state } from "./state.js";
import * as tree from "./tree.js";

let shown = {}; // the chat and the files that the box shows
let attaching = Promise.resolve();

drawers.push(() => {
  const chat = current();
  const { text, files } = draftOf(chat.id);
  if (chat.id !== shown.id) fit(Object.assign($("input"), { value: text }));
  if (files !== shown.files) $("attached").replaceChildren(...files.map((file) => chip(file, "detach")));
  shown = { id: chat.id, files };
  $("stop").hidden = !runsOf(chat).length;
});

$("input").oninput = ({ target }) => {
  saveDraft(current().id, { text: target.value });
  fit(target);
};

// Says so if there are images that the model cannot see.
function unseen(files) {
  const blind = files.some(({ picture }) => picture) && state.props && !state.props.modalities?.vision;
  if (blind) notify(`${modelOf(current())} cannot see images. Remove them, or choose a model that can.`);
  return blind;
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  const { hash } = location;
  await Promise.all([state.loading, attaching]);
  if (location.hash !== hash) return; // the user has left the chat, and the message stays its draft
  const chat = current();
  const { text: content, files } = draftOf(chat.id);
  if ((!content.trim() && !files.length) || unseen(files)) return;
  // The stored draft outlives the box until the message itself is stored.
  Object.assign(draftOf(chat.id), { text: "", files: [] });
  fit(Object.assign($("input"), { value: "" }));
  if (files.length) notify("");
  focusInput();
  const fresh = state.chats.has(chat.id) ? undefined : { ...chat, id: tree.newId() };
  const { id } = fresh ?? chat;
  if (fresh) {
    state.chats.set(id, fresh);
    history.replaceState(null, "", `#${id}`);
  }
  dispatchEvent(new Event("sent"));
  await respond(id, (stored) => tree.add(stored, parentOfNext(stored), { role: "user", content, files }), fresh);
  saveDraft(chat.id);
};

// A message that the server refused would spoil every later request, so the next becomes a version of it.
function parentOfNext(chat) {
  const last = tree.thread(chat).at(-1);
  return last?.refused ? last.parent : (last?.id ?? null);
}

function take(given) {
  const [{ id }, files, faults] = [current(), [...given], []];
  attaching = attaching.then(async () => {
    for (const file of files) {
      try {
        const attached = await attach(file);
        saveDraft(id, { files: [...draftOf(id).files, attached] });
      } catch (error) {
        faults.push(`Could not attach ${file.name}: ${error.message}.`);
      }
    }
    if (faults.length) notify(`${faults.join(" ")} Text files and PNG, JPEG, WebP, GIF and BMP images can be attached.`);
    else unseen(draftOf(id).files);
    draw();
  });
}

Object.assign(actions, {
  attach: () => $("files").click(),
  detach({ dataset }) {
    saveDraft(current().id, { files: draftOf(current().id).files.filter(({ id }) => id !== dataset.id) });
    discard([dataset]);
    notify("");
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
