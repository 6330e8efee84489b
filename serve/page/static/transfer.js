// Exports and imports chats, in the format of `/save` in `hybrid chat`.
//
// The page adds to that format: each file is a part of its own with a `name`, and a message may have DETAILS.

import { el } from "./dom.js";
import { keep, partOf, readText, unfenced } from "./files.js";
import { sendable } from "./images.js";
import { apiMessages } from "./request.js";
import { change, modelOf, thinkingOf } from "./state.js";
import { graft, newChat, thread, titleOf } from "./tree.js";

const FORMAT = "hybrid-chat";
const VERSION = 1;
const ROLES = ["system", "user", "assistant"];
const DETAILS = { model: "string", note: "string", omitted: "boolean" };

const details = (message) => Object.fromEntries(Object.entries(message).filter(([key, value]) => typeof value === DETAILS[key]));
const text = (value) => (typeof value === "string" ? value : undefined);

async function savedFields({ content, files = [], ...rest }) {
  const parts = await Promise.all(files.map(async (file) => ({ ...(await partOf(file)), name: file.name })));
  return { content: parts.length ? [...parts, ...(content ? [{ type: "text", text: content }] : [])] : content, ...details(rest) };
}

export async function exportChat(chat) {
  const thinking = thinkingOf(chat) ? thinkingOf(chat) === "on" : null;
  const messages = await apiMessages(chat, thread(chat), savedFields);
  const saved = { format: FORMAT, version: VERSION, model: chat.model ?? modelOf(chat), thinking, title: chat.title, messages };
  const href = URL.createObjectURL(new Blob([`${JSON.stringify(saved, null, 2)}\n`], { type: "application/json" }));
  el("a", { href, download: `${titleOf(chat).replace(/[^\p{L}\p{N}]+/gu, " ").trim().slice(0, 50) || "chat"}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Stores a saved chat as a new one, and gives its id. A fault anywhere in the file stores nothing.
export async function importChat(file) {
  const saved = parse(await readText(file));
  if (saved.format !== FORMAT) throw new Error(`it is not a saved chat, which has "format": "${FORMAT}"`);
  if (saved.version !== VERSION) throw new Error(`it has version ${JSON.stringify(saved.version ?? null)}, and this page reads version ${VERSION}`);
  if (!Array.isArray(saved.messages)) throw new Error('it needs a list of "messages"');
  const messages = saved.messages.map(readMessage);
  for (const { files } of messages)
    for (const [index, file] of files.entries())
      files[index] = await keep({ ...file, blob: (file.picture && (await sendable(file.blob))) || file.blob });
  const chat = newChat({
    system: messages[0]?.role === "system" ? messages.shift().content : "",
    thinking: typeof saved.thinking === "boolean" ? (saved.thinking ? "on" : "off") : undefined,
    title: text(saved.title),
    model: text(saved.model),
  });
  await change(chat.id, (stored) => graft(stored, messages), chat);
  return chat.id;
}

function parse(json) {
  if (json === null) throw new Error("it is not a saved chat, which is JSON in UTF-8");
  try {
    return JSON.parse(json) ?? {};
  } catch {
    throw new Error("it is not a saved chat, or is cut short: it is not valid JSON");
  }
}

function readMessage(message, index) {
  const fault = (need) => new Error(`message ${index + 1} needs ${need}`);
  function blobOf(url) {
    try {
      const [, type, base64] = /^data:([^,;]*)[^,]*;base64,(.*)$/s.exec(url);
      return new Blob([Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0))], { type });
    } catch {
      throw fault("each image or file whole, as a data URL in base64");
    }
  }

  if (!ROLES.includes(message?.role)) throw fault('a "role" of system, user or assistant');
  const [texts, files] = [[], []];
  for (const part of Array.isArray(message.content) ? message.content : [{ type: "text", text: message.content }]) {
    const name = text(part?.name) ?? text(part?.file?.filename);
    if (part?.type === "image_url") files.push({ name: name ?? "image", picture: true, blob: blobOf(part.image_url?.url) });
    else if (part?.type === "file") files.push({ name: name ?? "file", document: true, blob: blobOf(part.file?.file_data) });
    else if (part?.type !== "text" || typeof part.text !== "string") throw fault('its "content" as text, images and files');
    else if (name && unfenced(name, part.text)) files.push({ name, blob: new Blob([unfenced(name, part.text)]) });
    else texts.push(part.text);
  }
  return { ...details(message), role: message.role, content: texts.join("\n\n"), reasoning: text(message.reasoning_content), files };
}
