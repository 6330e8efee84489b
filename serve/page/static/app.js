// Starts the page, and handles what belongs to no one part of it: the keyboard, the address and scrolling.

import "./composer.js";
import { $, actions, touch } from "./dom.js";
import { deleteUnused } from "./files.js";
import "./messages.js";
import { migrate } from "./migrate.js";
import { notify } from "./notices.js";
import { recover } from "./reply.js";
import { poll } from "./server.js";
import "./settings.js";
import { showMenu } from "./sidebar.js";
import { current, draw, load, runsOf, state } from "./state.js";
import "./versions.js";

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.isComposing || document.querySelector("dialog[open]")) return;
  const editing = target.matches(".editor textarea");
  if (key === "Escape") {
    if (editing) actions.cancelEdit(target);
    else if (document.body.classList.contains("menu")) showMenu(false);
    else if (target !== $("search")) actions.stop();
  } else if (key === "Enter" && !event.shiftKey && !touch.matches && target.matches("textarea")) {
    event.preventDefault();
    if (editing) actions.resend(target);
    else $("composer").requestSubmit();
  } else if (key === "ArrowUp" && target === $("input") && !target.value && !runsOf(current()).length) {
    event.preventDefault();
    actions.editLast();
  }
});

// The view keeps to the end of the text. The least move upwards lets go; coming back near the end holds on again.
let following = true;
let lastTop = 0;
const follow = () => following && ($("scroller").scrollTop = $("scroller").scrollHeight);
$("scroller").onscroll = ({ target: { scrollTop, scrollHeight, clientHeight } }) => {
  const below = scrollHeight - scrollTop - clientHeight;
  following = scrollTop < lastTop ? below < 2 : following || below < 40;
  lastTop = scrollTop;
};
for (const id of ["messages", "scroller"]) new ResizeObserver(follow).observe($(id));
addEventListener("sent", () => (following = true));

function open() {
  following = true;
  draw();
  follow();
  showMenu(false);
}
addEventListener("hashchange", open);

async function loadChats() {
  const unreadable = (await load()) + (await migrate());
  if (unreadable) notify("unreadable", `${unreadable} saved chat(s) are damaged or from a newer version, and were left as they are.`);
  await recover();
  deleteUnused().catch(() => {}); // `load` has said if the database is off
}

state.loading = loadChats().finally(() => {
  state.loading = undefined;
  draw();
});
open();
poll();
