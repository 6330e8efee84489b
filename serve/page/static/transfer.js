// Exports and imports chats, in the format of `/save` in `hybrid chat`.

import { el } from "./dom.js";
import { contentOf, keep, readText, shrink } from "./files.js";
import { change, modelOf, thinkingOf } from "./state.js";
import { graft, newChat, thread, titleOf } from "./tree.js";

const FORMAT = "hybrid-chat";
const VERSION = 1;
const ROLES = ["system", "user", "assistant"];

// The messages as the API and a saved chat have them.
export async function apiMessages(chat, messages) {
  const turns = messages.map(async (message) => ({
    role: message.role,
    content: await contentOf(message),
    reasoning_content: message.reasoning || undefined,
  }));
  return [...(chat.system ? [{ role: "system", content: chat.system }] : []), ...(await Promise.all(turns))];
}

export async function exportChat(chat) {
  const thinking = thinkingOf(chat) ? thinkingOf(chat) === "on" : null;
  const messages = await apiMessages(chat, thread(chat));
  const saved = { format: FORMAT, version: VERSION, model: chat.model ?? modelOf(chat), thinking, title: chat.title, messages };
  const href = URL.createObjectURL(new Blob([`${JSON.stringify(saved, null, 2)}\n`], { type: "application/json" }));
  el("a", { href, download: `${titleOf(chat).replace(/[^\p{L}\p{N}]+/gu, " ").trim().slice(0, 50) || "chat"}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Stores a saved chat as a new one, and gives its id. A fault anywhere in the file stores nothing.
export async function importChat(file) {
  const saved = JSON.parse(await readText(file));
  if (saved?.format !== FORMAT) throw new Error(`it lacks "format": "${FORMAT}"`);
  if (saved.version !== VERSION) throw new Error(`it has version ${saved.version}, and this page reads version ${VERSION}`);
  if (!Array.isArray(saved.messages)) throw new Error('it needs a list of "messages"');
  const messages = saved.messages.map(readMessage);
  // Scaling can fail, so no image is stored until all are scaled.
  for (const message of messages) message.files = await Promise.all(message.files.map(shrink));
  for (const message of messages) message.files = await Promise.all(message.files.map((blob) => keep("image", blob)));
  const chat = newChat({
    system: messages[0]?.role === "system" ? messages.shift().content : "",
    thinking: typeof saved.thinking === "boolean" ? (saved.thinking ? "on" : "off") : undefined,
    title: text(saved.title),
    model: text(saved.model),
  });
  await change(chat.id, (stored) => graft(stored, messages), chat);
  return chat.id;
}

const text = (value) => (typeof value === "string" ? value : undefined);

function readMessage(message, index) {
  const fault = (need) => new Error(`message ${index + 1} needs ${need}`);
  if (!ROLES.includes(message?.role)) throw fault('a "role" of system, user or assistant');
  const [texts, files] = [[], []];
  for (const part of Array.isArray(message.content) ? message.content : [{ type: "text", text: message.content }]) {
    const picture = part?.type === "image_url" && /^data:(image\/[\w.+-]+);base64,(.*)$/s.exec(part.image_url?.url);
    if (picture) files.push(new Blob([Uint8Array.from(atob(picture[2]), (byte) => byte.charCodeAt(0))], { type: picture[1] }));
    else if (part?.type === "text" && typeof part.text === "string") texts.push(part.text);
    else throw fault('its "content" as text, and any image as a data URL');
  }
  return { role: message.role, content: texts.join("\n\n"), reasoning: text(message.reasoning_content), files };
}
