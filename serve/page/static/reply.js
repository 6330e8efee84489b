// Gets a reply from the server, and keeps it stored while it streams.

import * as api from "./api.js";
import { $ } from "./dom.js";
import { askForKey } from "./key.js";
import * as local from "./local.js";
import { change, draw, drawers, modelOf, runsOf, state, thinkingOf } from "./state.js";
import { apiMessages } from "./transfer.js";
import * as tree from "./tree.js";

const NOTES = { length: "Cut off at the token limit" };
const SAVE_MS = 1000;
const WAIT_MS = 100;
const REFUSED = [400, 413]; // the same request would fail again

// `place` gets the stored chat, may add to it, and returns the message to answer. `fresh` is as for `change`.
// This resolves once that message is stored, while the reply goes on.
export async function respond(id, place, fresh) {
  const reply = { id: tree.newId(), role: "assistant", content: "", reasoning: "" };
  const run = { chat: id, reply, abort: new AbortController(), phase: "queued" };
  state.failures.delete(id);
  const begin = (chat) => {
    tree.add(chat, place(chat).id, { ...reply, live: Date.now() });
    Object.assign(chat, { updated: Date.now(), model: modelOf(chat) ?? chat.model });
    state.runs.set(reply.id, run);
  };
  await change(id, begin, fresh);
  if (state.runs.has(reply.id)) complete(run);
}

export const stop = (chat) => runsOf(chat).forEach((run) => run.abort.abort());

async function complete(run) {
  const { chat: id, reply, abort } = run;
  const store = (chat) => Object.assign(tree.find(chat, reply.id) ?? {}, reply, { live: Date.now() });
  const saving = setInterval(() => change(id, store), SAVE_MS);
  let failure;
  try {
    await receive(api.complete(await request(run), id, abort.signal), run);
  } catch (error) {
    reply.note = abort.signal.aborted ? "Stopped" : "Interrupted";
    if (!abort.signal.aborted) failure = error;
    if (error.status === 401) askForKey();
  }
  clearInterval(saving);
  await change(id, (chat) => finish(chat, reply, failure));
  state.runs.delete(reply.id);
  if (failure) state.failures.set(id, failure);
  $("announce").textContent = reply.content;
  draw();
}

// A reply that failed before its first word is taken out, which shows the version before it again.
function finish(chat, reply, failure) {
  const stored = tree.find(chat, reply.id);
  if (!stored) return;
  const question = tree.find(chat, stored.parent);
  if (reply.content || reply.reasoning || !reply.note) Object.assign(stored, reply, { live: undefined });
  else tree.remove(chat, reply.id);
  if (question) question.refused = REFUSED.includes(failure?.status);
}

// Waits for any earlier reply of the chat, in this tab or another, since the model must see all of it.
async function request(run) {
  const earlier = () => tree.before(state.chats.get(run.chat), run.reply.id);
  while (earlier().some(tree.isLive)) {
    run.phase = "following";
    await new Promise((resolve) => setTimeout(resolve, WAIT_MS));
    run.abort.signal.throwIfAborted();
  }
  run.phase = "queued";
  const chat = state.chats.get(run.chat);
  const sent = earlier().filter((message) => !message.omitted && (message.content || !message.live));
  return {
    ...state.settings.sampling,
    model: modelOf(chat),
    messages: await apiMessages(chat, sent),
    chat_template_kwargs: thinkingOf(chat) ? { enable_thinking: thinkingOf(chat) === "on" } : undefined,
  };
}

async function receive(chunks, run) {
  const { reply } = run;
  let first; // when the first token came, and how many there were then
  let frame = 0;
  for await (const { choices: [choice] = [], usage, timings, prompt_progress: progress } of chunks) {
    reply.reasoning += choice?.delta.reasoning_content ?? "";
    reply.content += choice?.delta.content ?? "";
    reply.note ??= NOTES[choice?.finish_reason];
    Object.assign(run, { progress, phase: "running" });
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
      streamDrawers.forEach((drawer) => drawer(run));
    });
  }
}

// These draw what a chunk changes, so that a frame costs the same in a long chat as in a short one.
export const streamDrawers = [];

// The chat was deleted, here or in another tab.
drawers.push(() => state.runs.forEach((run) => state.chats.has(run.chat) || run.abort.abort()));

// The database may not finish a write while the page closes, so a reply waits in local storage for `recover`.
addEventListener("pagehide", () => {
  for (const { chat, reply } of state.runs.values())
    local.write(`hybrid.reply.${reply.id}`, { chat, reply: { ...reply, note: reply.note ?? "Interrupted" } });
});

addEventListener("storage", ({ key, newValue }) => key?.startsWith("hybrid.reply.") && newValue && recover());

export async function recover() {
  for (const name of local.names("hybrid.reply.")) {
    const left = local.read(name);
    const end = (chat) => tree.find(chat, left.reply.id)?.live && finish(chat, left.reply);
    if (left && (await change(left.chat, end))) local.erase(name);
  }
}
