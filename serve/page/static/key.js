// Asks for the API key, and keeps it once the server has accepted it.

import * as api from "./api.js";
import { $, actions } from "./dom.js";
import { storing } from "./local.js";
import { notify } from "./notices.js";

const KEY = "hybrid.key";
const REFUSED = "The server refused that key.";
const { key: field, remember } = $("key-form").elements;

api.credentials.key = storing(() => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY)) ?? "";

function ask(hint, required) {
  $("key-hint").textContent = hint;
  Object.assign(field, { value: "", required });
  $("key").showModal();
}

actions.enterKey = () => ask(api.credentials.key ? REFUSED : "This server needs a key.", true);
actions.changeKey = () => ask("Leave it empty to forget the key that this browser holds.", false);

// The dialog opens by itself only if it would take the keyboard from nothing.
export function keyRefused() {
  notify("key", "The server answers only with its API key.", ["enterKey", "Enter the key"]);
  const typing = document.activeElement.matches("textarea, input") && document.activeElement.value;
  if (!typing && !document.querySelector("dialog[open]")) actions.enterKey();
}

function use(key) {
  api.credentials.key = key;
  notify("key");
  dispatchEvent(new Event("keychange"));
}

$("key-form").onsubmit = async (event) => {
  event.preventDefault();
  const key = field.value.trim();
  if (!key && field.required) return;
  try {
    if (key) await api.get("v1/models", key);
  } catch (error) {
    field.select();
    $("key-hint").textContent = error.status === 401 ? REFUSED : error.message;
    return;
  }
  storing(() => {
    sessionStorage.removeItem(KEY);
    if (key) (remember.checked ? localStorage : sessionStorage).setItem(KEY, key);
    else localStorage.removeItem(KEY);
  });
  $("key").close();
  use(key);
};

addEventListener("storage", ({ key, newValue }) => key === KEY && newValue && !sessionStorage.getItem(KEY) && use(newValue));
