// The page's state, and everything that the user can do to it.

import * as api from "./api.js";
import { $, copy } from "./dom.js";
import * as store from "./store.js";
import * as view from "./view.js";

const POLL_MS = 3000;
const NOTES = { length: "Cut off at the token limit" };

let settings = store.loadSettings();
let chats = []; // newest first
let chat; // the one on screen; it joins `chats` with its first message
let running = null; // {chat, reply, abort, progress} while a reply streams
let failure = null; // {chat, text} of the last request, if it failed
let health;
let following = true; // whether the view keeps to the end of the text

// Storage can be full or switched off. The page then goes on, and says that it is not saving.
function storing(work) {
  try {
    work();
  } catch (error) {
    view.notify(`The browser's storage is full or off (${error.name}), so changes last only until this tab closes.`);
  }
}

function save(changed) {
  changed.updated = Date.now();
  chats = [changed, ...chats.filter((other) => other !== changed)];
  storing(() => store.saveChat(changed));
}

function load() {
  const stored = store.loadChats();
  chats = stored.chats.map((found) => (found.id === running?.chat.id ? running.chat : found));
  if (stored.unreadable) view.notify(`${stored.unreadable} saved chat(s) are damaged or from a newer version, and were left as they are.`);
}

const liveReply = () => (running?.chat === chat ? running.reply : null);

function draw() {
  view.drawChats(chats, chat);
  view.drawMessages(chat, liveReply(), failure?.chat === chat && failure.text);
  document.body.classList.toggle("running", Boolean(running));
  document.documentElement.dataset.theme = settings.theme;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  drawLive();
}

function drawLive() {
  if (liveReply()) view.drawReply($("messages").lastChild, running.reply, true, running.progress);
  drawStrip();
  if (following) $("scroller").scrollTop = $("scroller").scrollHeight;
}

const drawStrip = () => view.drawStrip(health, liveReply()?.stats ?? chat.messages.findLast((m) => m.stats)?.stats);

function open() {
  chat = chats.find(({ id }) => `#${id}` === location.hash) ?? store.newChat(settings.system);
  following = true;
  showMenu(false);
  draw();
  focusInput();
}

// Makes `messages` the chat's history, and streams a reply to it.
async function respond(messages) {
  if (running) return;
  const [target, before] = [chat, chat.messages];
  const reply = { role: "assistant", content: "", reasoning: "" };
  const abort = new AbortController();
  [target.messages, running, failure, following] = [messages, { chat: target, reply, abort }, null, true];
  save(target);
  history.replaceState(null, "", `#${target.id}`);
  draw();
  focusInput();
  try {
    await receive(api.complete(target, settings, abort.signal), reply);
  } catch (error) {
    reply.note = abort.signal.aborted ? "Stopped" : "Interrupted";
    if (!abort.signal.aborted) failure = { chat: target, text: error.message };
    if (error.status === 401) askForKey();
  }
  running = null;
  if (reply.content || reply.reasoning || !reply.note) target.messages = [...messages, reply];
  else if (before.includes(messages.at(-1))) target.messages = before; // a failed regeneration keeps the old reply
  if (chats.includes(target)) save(target);
  $("announce").textContent = reply.content;
  draw();
}

async function receive(chunks, reply) {
  let first; // when the first token came, and how many there were then
  let frame = 0;
  for await (const { choices: [choice] = [], usage, timings, prompt_progress: progress } of chunks) {
    reply.reasoning += choice?.delta.reasoning_content ?? "";
    reply.content += choice?.delta.content ?? "";
    reply.note ??= NOTES[choice?.finish_reason];
    running.progress = progress;
    if (usage) {
      const [time, tokens] = [performance.now(), usage.completion_tokens];
      if (tokens) first ??= { time, tokens };
      // The server times the whole reply. Until then it is timed here, once there is enough to go by.
      const seconds = (time - first?.time) / 1000;
      const speed = timings?.predicted_per_second ?? (seconds > 0.25 ? (tokens - first.tokens) / seconds : 0);
      reply.stats = { context: usage.total_tokens, cached: usage.prompt_tokens_details?.cached_tokens, speed };
    }
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      drawLive();
    });
  }
}

const indexOf = (node) => Number(node.closest("article").dataset.index);

async function copyFrom(button, text) {
  try {
    await copy(text);
    button.dataset.label ??= button.textContent;
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = button.dataset.label), 1500);
  } catch (error) {
    view.notify(`Could not copy: ${error.message}.`);
  }
}

const actions = {
  copy: (button) => copyFrom(button, chat.messages[indexOf(button)].content),
  copyCode: (button) => copyFrom(button, button.closest("figure").querySelector("code").textContent),
  edit: (node) => view.drawEditor(node.closest("article"), chat.messages[indexOf(node)].content),
  cancelEdit() {
    draw();
    focusInput();
  },
  resend(node) {
    const content = node.closest(".editor").querySelector("textarea").value;
    if (content.trim()) respond([...chat.messages.slice(0, indexOf(node)), { role: "user", content }]);
  },
  regenerate: () => respond(chat.messages.slice(0, chat.messages.findLastIndex((m) => m.role === "user") + 1)),
  remove(button) {
    const doomed = chats.find(({ id }) => id === button.parentNode.dataset.id);
    if (!confirm(`Delete “${view.titleOf(doomed)}”?`)) return;
    if (running?.chat === doomed) running.abort.abort();
    chats = chats.filter((other) => other !== doomed);
    storing(() => store.deleteChat(doomed));
    if (doomed === chat) location.hash = "";
    else view.drawChats(chats, chat);
  },
  close: (button) => button.closest("dialog").close(),
};

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  if (button) actions[button.dataset.action](button);
  if (event.target.matches("summary")) {
    event.preventDefault();
    view.setReasoningOpen(event.target.closest("article"), !event.target.parentNode.open);
  }
  if (event.target.closest("#chats a, #scrim, #new")) showMenu(false);
});

// On a touch screen, Enter adds a line and the keyboard stays down until it is asked for.
const touch = matchMedia("(pointer: coarse)");
const focusInput = () => touch.matches || $("input").focus();

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.isComposing || document.querySelector("dialog[open]")) return;
  const editing = target.matches(".editor textarea");
  if (key === "Escape") {
    if (editing) actions.cancelEdit();
    else if (document.body.classList.contains("menu")) showMenu(false);
    else running?.abort.abort();
  } else if (key === "Enter" && !event.shiftKey && !touch.matches && target.matches("textarea")) {
    event.preventDefault();
    if (editing) actions.resend(target);
    else $("composer").requestSubmit();
  } else if (key === "ArrowUp" && target === $("input") && !target.value && !running) {
    event.preventDefault();
    [...document.querySelectorAll("[data-action=edit]")].at(-1)?.click();
  }
});

function showMenu(shown) {
  document.body.classList.toggle("menu", shown);
  document.querySelector("main").inert = shown;
  $("menu").setAttribute("aria-expanded", shown);
  if (shown) $("new").focus();
  else focusInput();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = $("input").value;
  if (running || !content.trim()) return;
  $("input").value = "";
  view.fit($("input"));
  respond([...chat.messages, { role: "user", content }]);
};
$("stop").onclick = () => {
  running?.abort.abort();
  focusInput();
};
$("new").onclick = () => (location.hash = "");
$("menu").onclick = () => showMenu(true);
$("notice").lastChild.onclick = () => view.notify("");
document.oninput = ({ target }) => target.matches("main textarea") && view.fit(target);
window.onhashchange = open;

// The least move upwards lets go of a stream; coming back near the end takes it up again.
let lastTop = 0;
$("scroller").onscroll = ({ target: { scrollTop, scrollHeight, clientHeight } }) => {
  const below = scrollHeight - scrollTop - clientHeight;
  following = scrollTop < lastTop ? below < 2 : following || below < 40;
  lastTop = scrollTop;
};

// Another tab changed something.
window.onstorage = () => {
  const shown = JSON.stringify(chat.messages);
  settings = store.loadSettings();
  load();
  chat = chats.find(({ id }) => id === chat.id) ?? chat;
  if (JSON.stringify(chat.messages) === shown) view.drawChats(chats, chat);
  else draw();
};

// A reply that is cut short by a reload is kept as far as it got.
window.onpagehide = () => {
  const { chat, reply } = running ?? {};
  if (reply?.content || reply?.reasoning) store.saveChat({ ...chat, messages: [...chat.messages, { ...reply, note: "Interrupted" }] });
};

const fields = $("settings-form").elements;
const samplingFields = [...fields].filter((field) => field.type === "number");

$("open-settings").onclick = () => {
  fields.system.value = chat.system;
  fields.thinking.value = settings.thinking;
  fields.theme.value = settings.theme;
  for (const field of samplingFields) field.value = settings.sampling[field.name] ?? "";
  $("settings").showModal();
};

$("settings-form").onsubmit = (event) => {
  event.preventDefault();
  const sampling = Object.fromEntries(samplingFields.filter((f) => f.value).map((f) => [f.name, f.valueAsNumber]));
  settings = { system: fields.system.value, thinking: fields.thinking.value, theme: fields.theme.value, sampling };
  storing(() => store.saveSettings(settings));
  chat.system = settings.system;
  if (chat.messages.length) save(chat);
  $("settings").close();
  draw();
};

function askForKey(hint = api.credentials.key ? "The server refused that key." : "This server needs a key.") {
  $("key-hint").textContent = hint;
  $("key-form").elements.key.value = "";
  $("key").showModal();
}

$("open-key").onclick = () => askForKey("Leave it empty to forget the key that this browser holds.");

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  const { key, remember } = event.target.elements;
  api.credentials.key = key.value.trim();
  storing(() => store.saveKey(api.credentials.key, remember.checked));
  $("key").close();
  describeModel();
};

async function describeModel() {
  try {
    const [models, props] = await Promise.all([api.get("v1/models"), api.get("props")]);
    $("model").textContent = models.data[0].id;
    for (const field of samplingFields) field.placeholder = props.defaults[field.name] ?? field.placeholder;
  } catch (error) {
    if (error.status === 401) askForKey();
    else view.notify(error.message);
  }
}

async function poll() {
  if (!document.hidden) {
    const wasLoaded = health?.model_loaded;
    health = await api.health();
    drawStrip();
    if (health?.model_loaded && !wasLoaded) describeModel();
  }
  setTimeout(poll, POLL_MS);
}

storing(() => {
  api.credentials.key = store.loadKey();
  load();
});
open();
poll();
