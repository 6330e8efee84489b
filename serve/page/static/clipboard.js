// Copies text, and says so on the button that was pressed.

import { notify } from "./notices.js";

async function toClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP, as a phone sees it across the room, has no clipboard API.
  const give = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", give, { once: true });
  if (!document.execCommand("copy")) throw new Error("the browser does not allow it");
}

export async function copy(button, text) {
  try {
    await toClipboard(text);
    button.dataset.label ??= button.textContent;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = button.dataset.label), 1500);
  } catch (error) {
    notify("action", `Could not copy: ${error.message}.`);
  }
}
