// Gets a reply from the server, and keeps it stored while it streams.

import * as api from "./api.js";
import { $ } from "./dom.js";
import { keyRefused } from "./key.js";
import * as local from "./local.js";
import { fits, history, isTooLong, requestFor } from "./request.js";
import { change, draw, drawers, modelOf, runsOf, state } from "./state.js";
import * as tree from "./tree.js";

export const NOTES = { limit: "Cut off at the token limit", context: "Cut off at the end of the context" };
const SAVE_MS = 1000;
const WAIT_MS = 100;
const REFUSED = [400, 413]; // the same request would fail again

// `place` gets the stored chat, may add to it, and returns the message to answer. `fresh` is as for `change`,
// and `thinking` overrides the chat's setting.
// This resolves once that message is stored, while the reply goes on.
export async function respond(id, place, { fresh, thinking } = {}) {
  const reply = { id: tree.newId(), role: "assistant", content: "", reasoning: "" };
  const run = { chat: id, reply, thinking, abort: new AbortController(), phase: "queued" };
  state.failures.delete(id);
  const begin = (chat) => {
    const question = place(chat);
    if (question.omitted) for (const message of [...tree.before(chat, question.id), question]) delete message.omitted;
    run.question = question.id;
    tree.add(chat, question.id, { ...reply, live: Date.now() });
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
    if (error.status === 401) keyRefused();
  }
  clearInterval(saving);
  if (failure && isTooLong(failure)) failure.alone = await isTooLongAlone(run).catch(() => false);
  let followed; // by a later message, whose own reply then decides how the chat goes on
  await change(id, (chat) => {
    followed = tree.children(chat, reply.id).length > 0;
    finish(chat, reply, failure);
  });
  state.runs.delete(reply.id);
  const last = state.chats.has(id) && tree.thread(state.chats.get(id)).at(-1).id;
  if (failure && !followed) state.failures.set(id, Object.assign(failure, { question: run.question, last }));
  $("announce").textContent = reply.content;
  draw();
}

async function isTooLongAlone(run) {
  const chat = state.chats.get(run.chat);
  return !(await fits(chat, [tree.find(chat, run.question)]));
}

// A reply that failed before its first word is taken out, which shows the version before it again.
function finish(chat, reply, failure) {
  const stored = tree.find(chat, reply.id);
  if (!stored) return;
  const question = tree.find(chat, stored.parent);
  if (reply.content || reply.reasoning || !reply.note) Object.assign(stored, reply, { live: undefined });
  else tree.remove(chat, stored);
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
  return requestFor(chat, history(chat, tree.find(chat, run.question)), run.thinking);
}

async function receive(chunks, run) {
  const { reply } = run;
  let first; // when the first token came, and how many there were then
  let frame = 0;
  for await (const { choices: [choice] = [], model, usage, timings, prompt_progress: progress } of chunks) {
    reply.reasoning += choice?.delta.reasoning_content ?? "";
    reply.content += choice?.delta.content ?? "";
    reply.model = model ?? reply.model;
    if (choice?.finish_reason === "length") reply.note = NOTES.limit;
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
  const props = reply.note && (await api.props(reply.model).catch(() => null));
  if (reply.stats?.context >= props?.context_length) reply.note = NOTES.context;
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
