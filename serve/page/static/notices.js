// The notices above the message box. Each belongs to a cause, and goes when its cause does.
//
// The cause "action" is whatever the user did last: its notice goes with the next thing that they do.

import { $, actions, button, el, patch } from "./dom.js";

const notices = new Map(); // by cause: {text, remedy, dismissed}

// No `text` ends the notice. A `remedy` is [action, label], for a button in place of Dismiss.
export function notify(cause, text, remedy = ["dismiss", "Dismiss"]) {
  if ((notices.get(cause)?.text ?? "") === (text || "")) return;
  if (text) notices.set(cause, { text, remedy });
  else notices.delete(cause);
  drawNotices();
}

function drawNotices() {
  const shown = new Map([...notices.values()].filter(({ dismissed }) => !dismissed).map(({ text, remedy }) => [text, remedy]));
  patch($("notice"), [...shown].map(([text, remedy]) => el("div", {}, el("span", { role: "alert" }, text), button(...remedy))));
  $("notice").hidden = !shown.size;
}

actions.dismiss = ({ previousSibling: { textContent } }) => {
  for (const notice of notices.values()) notice.dismissed ||= notice.text === textContent;
  drawNotices();
};

for (const event of ["hashchange", "action"]) addEventListener(event, ({ detail }) => detail === "dismiss" || notify("action"));
