// What the page knows, and the one way to change a chat. A change is applied to the stored chat, never to this
// tab's copy, so that tabs cannot undo each other's work.

import * as database from "./database.js";
import { keepingFocus } from "./dom.js";
import * as local from "./local.js";
import { notify } from "./notices.js";
import { VERSION, newChat, thread } from "./tree.js";

const SETTINGS = "hybrid.settings";
const storedSettings = () => ({ system: "", thinking: "", theme: "", sampling: {}, ...local.read(SETTINGS) });

export const state = {
  chats: new Map(),
  loading: undefined, // a promise, until the stored chats have been read
  settings: storedSettings(),
  runs: new Map(), // by the reply's id, while this tab writes it: {chat, reply, abort, phase, progress}
  failures: new Map(), // by the chat's id: the error of its last request, with `question` and `last`
  health: undefined, // the answer of /health: null if there was none
  models: [],
  props: new Map(), // by model: the answer of /props
};

// The chat on screen. A new one is stored with its first message.
export function current() {
  const id = location.hash.slice(1);
  return state.chats.get(id) ?? newChat({ id: (state.loading && id) || "new", system: state.settings.system });
}

export const runsOf = (chat) => [...state.runs.values()].filter((run) => run.chat === chat.id);
export const thinkingOf = (chat) => chat.thinking ?? state.settings.thinking;
export const modelOf = (chat) => [chat.model, state.settings.model].find((id) => state.models.includes(id)) ?? state.models[0];
export const propsOf = (chat) => state.props.get(modelOf(chat));

// A failure counts only while the chat still ends as it did then.
export function failureOf(chat) {
  const failure = state.failures.get(chat.id);
  return failure?.last === thread(chat).at(-1)?.id ? failure : undefined;
}

export const drawers = [];
export const draw = () => keepingFocus(() => drawers.forEach((drawer) => drawer()));

const tabs = new BroadcastChannel("hybrid");
const unsaved = new Set(); // chats of which this tab holds more than the storage does

function saved(id) {
  unsaved.delete(id);
  if (!unsaved.size) notify("chats");
}

function hold(id, chat) {
  if (chat?.version === VERSION) state.chats.set(id, chat);
  else state.chats.delete(id);
}

// Calls `edit` on a chat, unless it has been deleted. `fresh` is the chat if it is not stored yet.
// Gives whether the change was stored.
export async function change(id, edit, fresh) {
  const edited = (chat) => {
    if (!chat) return undefined;
    edit((chat = structuredClone(chat)));
    return chat;
  };
  try {
    hold(id, await database.update("chats", id, (stored) => edited(unsaved.has(id) ? state.chats.get(id) : (stored ?? fresh))));
    saved(id);
    tabs.postMessage({ id });
  } catch (error) {
    local.warn("chats", error);
    hold(id, edited(state.chats.get(id) ?? fresh));
    unsaved.add(id);
  }
  draw();
  return !unsaved.has(id);
}

export async function forget(id) {
  await database.remove("chats", id).then(() => saved(id), (error) => local.warn("chats", error));
  hold(id, undefined);
  tabs.postMessage({ id, deleted: true });
  draw();
}

tabs.onmessage = async ({ data: { id, deleted } }) => {
  if (deleted || !unsaved.has(id)) hold(id, await database.get("chats", id));
  draw();
};

// Reads the stored chats, and gives how many are of another version.
export async function load() {
  const chats = await database.all("chats").catch((error) => local.warn("chats", error) ?? []);
  for (const chat of chats) hold(chat.id, chat);
  return chats.filter((chat) => chat.version !== VERSION).length;
}

export function changeSettings(changes) {
  state.settings = { ...state.settings, ...changes };
  local.write(SETTINGS, state.settings);
  draw();
}

addEventListener("storage", ({ key }) => {
  if (key !== SETTINGS) return;
  state.settings = storedSettings();
  draw();
});
