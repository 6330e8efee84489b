// What the browser keeps. Each chat has a key of its own, so two tabs never overwrite each other's chats.
//
//   hybrid.chat.ID    {version, id, updated, system, messages: [{role, content, reasoning?, note?, stats?}]}
//   hybrid.settings   {version, system, thinking, theme, sampling: {temperature?, ...}}
//   hybrid.key        the API key: for this tab only, unless the user asks for it to be remembered

const VERSION = 1;
const CHAT = "hybrid.chat.";
const SETTINGS = "hybrid.settings";
const KEY = "hybrid.key";

// Null for what is absent, damaged or of another version. Such an entry is left as it is.
function read(name) {
  try {
    const value = JSON.parse(localStorage.getItem(name));
    return value?.version === VERSION ? value : null;
  } catch {
    return null;
  }
}

const write = (name, value) => localStorage.setItem(name, JSON.stringify({ ...value, version: VERSION }));
const isChat = (chat) => Array.isArray(chat?.messages) && chat.messages.every((m) => typeof m?.content === "string");

export function newChat(system) {
  const id = [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
  return { id, updated: Date.now(), system, messages: [] };
}

// The chats, newest first, and how many more could not be read.
export function loadChats() {
  const found = Object.keys(localStorage).filter((name) => name.startsWith(CHAT)).map(read);
  const chats = found.filter(isChat).sort((a, b) => b.updated - a.updated);
  return { chats, unreadable: found.length - chats.length };
}

export const saveChat = (chat) => write(CHAT + chat.id, chat);
export const deleteChat = (chat) => localStorage.removeItem(CHAT + chat.id);

export const loadSettings = () => ({ system: "", thinking: "", theme: "", sampling: {}, ...read(SETTINGS) });
export const saveSettings = (settings) => write(SETTINGS, settings);

export const loadKey = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY) ?? "";

export function saveKey(key, remember) {
  for (const storage of [localStorage, sessionStorage]) storage.removeItem(KEY);
  if (key) (remember ? localStorage : sessionStorage).setItem(KEY, key);
}
