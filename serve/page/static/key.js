// Asks for the API key, and keeps it.

import { credentials } from "./api.js";
import { $ } from "./dom.js";
import { storing } from "./local.js";

const KEY = "hybrid.key";

credentials.key = storing(() => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY)) ?? "";

export function askForKey(hint = credentials.key ? "The server refused that key." : "This server needs a key.") {
  if ($("key").open) return;
  $("key-hint").textContent = hint;
  $("key-form").elements.key.value = "";
  $("key").showModal();
}

$("open-key").onclick = () => askForKey("Leave it empty to forget the key that this browser holds.");

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  const { key, remember } = event.target.elements;
  credentials.key = key.value.trim();
  storing(() => {
    for (const storage of [localStorage, sessionStorage]) storage.removeItem(KEY);
    if (credentials.key) (remember.checked ? localStorage : sessionStorage).setItem(KEY, credentials.key);
  });
  $("key").close();
  dispatchEvent(new Event("keychange"));
};
