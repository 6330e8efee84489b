// Makes the request for a reply, and works out how much of a chat fits in the model's context.

import * as api from "./api.js";
import { partOf } from "./files.js";
import { modelOf, state, thinkingOf } from "./state.js";
import { before } from "./tree.js";

const FILLED = 0.75; // of the context, once turns have been left out. The rest is for the reply.

// The messages that the model is given to answer a question.
export const history = (chat, question) =>
  [...before(chat, question.id).filter((message) => !message.omitted && (message.content || !message.live)), question];

// Files come before the text, so that an edit finds them in the prefix cache.
async function contentOf({ content, files = [] }) {
  const parts = await Promise.all(files.map(partOf));
  const media = parts.filter(({ type }) => type !== "text");
  const text = [...parts.map((part) => part.text), content].filter(Boolean).join("\n\n");
  return media.length ? [...media, ...(text ? [{ type: "text", text }] : [])] : text;
}

// The messages as the API has them. `fields` gives each one's content, and anything else to add.
export async function apiMessages(chat, messages, fields = async (message) => ({ content: await contentOf(message) })) {
  const turns = messages.map(async (message) => ({
    role: message.role,
    reasoning_content: message.reasoning || undefined,
    ...(await fields(message)),
  }));
  return [...(chat.system ? [{ role: "system", content: chat.system }] : []), ...(await Promise.all(turns))];
}

export const requestFor = async (chat, messages, thinking = thinkingOf(chat)) => ({
  ...state.settings.sampling,
  model: modelOf(chat),
  messages: await apiMessages(chat, messages),
  chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined,
});

export const isTooLong = (error) => error.code === "context_length_exceeded" || error.status === 413;

// Whether the messages take less than this share of the context.
export async function fits(chat, messages, share = 1) {
  const request = await requestFor(chat, messages);
  try {
    const { prompt } = await api.post("apply-template", request);
    const { num_tokens: tokens } = await api.post("tokenize", { model: request.model, text: prompt });
    return tokens < share * (await api.props(request.model)).context_length;
  } catch (error) {
    if (isTooLong(error) || error.status === 400) return false;
    throw error;
  }
}

// The oldest messages to leave out: half of the turns, and half of the rest, until what remains fits.
export async function oldestTurns(chat, question) {
  const sent = history(chat, question);
  const starts = sent.flatMap(({ role }, index) => (role === "user" ? [index] : []));
  let kept = Math.ceil(starts.length / 2);
  while (kept > 1 && !(await fits(chat, sent.slice(starts.at(-kept)), FILLED))) kept >>= 1;
  return sent.slice(0, starts.at(-kept));
}
