// Attached files. A message holds {id, name, picture, document?}, and the database holds the contents.
//
// An image is a `picture`. UTF-8 text is sent in the message's text. Anything else is a `document`, such as a
// PDF, which the server reads.

import * as api from "./api.js";
import * as database from "./database.js";
import { button, el } from "./dom.js";
import { draftedFiles } from "./drafts.js";
import { paint, sendable } from "./images.js";
import { warn } from "./local.js";
import { newId } from "./tree.js";

const MAX_TEXT_BYTES = 8 << 20;
const MAX_BYTES = 64 << 20;
const THUMBNAIL_SIDE = 448;
const GRACE_MS = 3600_000; // within which another tab may still be about to refer to a file

const unsaved = new Map();

export async function keep({ blob, name, picture = false, document }) {
  const file = { id: newId(), name, picture, document };
  const record = { id: file.id, type: blob.type, bytes: await blob.arrayBuffer(), added: Date.now() };
  await database.put("files", record).catch((error) => {
    unsaved.set(file.id, record);
    warn("files", error);
  });
  return file;
}

// Deletes the files that no stored message or draft refers to: those given, or else all but the newest.
export async function deleteUnused(files) {
  const ids = files?.map(({ id }) => id) ?? (await database.keys("files"));
  const referred = JSON.stringify([await database.all("chats"), draftedFiles()]); // in chats of any version
  for (const id of ids.filter((id) => !referred.includes(id)))
    if (files || !(Date.now() - (await database.get("files", id))?.added < GRACE_MS)) await database.remove("files", id);
}

// Null if the browser no longer holds the file.
async function contents({ id }) {
  const record = unsaved.get(id) ?? (await database.get("files", id));
  return record ? new Blob([record.bytes], { type: record.type }) : null;
}

// Null unless the file is UTF-8 text.
export async function readText(file) {
  const bytes = await file.arrayBuffer().catch(() => Promise.reject(new Error("it is a folder, or cannot be read")));
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
    return text.includes("\0") || /^\s*%PDF-/.test(text) ? null : text;
  } catch {
    return null;
  }
}

// Checks and stores a file that the user handed in. What the browser cannot read, the server judges.
export async function attach(file, model) {
  const { name } = file;
  const picture = /^image\/(?!svg)/.test(file.type);
  const image = picture && (await sendable(file));
  if (image) return keep({ name, picture, blob: image });
  if (file.size > MAX_BYTES) throw new Error(`it is over ${MAX_BYTES >> 20} MiB`);
  const text = picture ? null : await readText(file);
  if (text !== null && file.size > MAX_TEXT_BYTES) throw new Error(`it is over ${MAX_TEXT_BYTES >> 20} MiB of text`);
  if (text !== null) return keep({ name, blob: new Blob([text]) });
  const described = { name, picture, document: !picture || undefined, blob: file };
  await api.post("apply-template", { model, messages: [{ role: "user", content: [await partFor(described, file)] }] }).catch((error) => {
    if (error.code !== "context_length_exceeded") throw new Error(error.message.replace(/^messages\S*/, "it"));
  });
  return keep(described);
}

// An image is drawn on a canvas, so that the page's policy need allow no source of images.
// With an `action`, the chip has a button that runs it to remove the file.
export function chip(file, action) {
  const remove = action && button(action, "×", { "aria-label": `Remove ${file.name}`, "data-id": file.id });
  const name = el("span", {}, file.name);
  const canvas = file.picture && el("canvas", { role: "img", "aria-label": file.name, title: file.name, width: 0, height: 0 });
  (async () => {
    const blob = await contents(file);
    if (!blob) name.append(" (no longer stored)");
    if (canvas) paint(canvas, await createImageBitmap(blob), THUMBNAIL_SIDE);
  })().catch(() => canvas && canvas.replaceWith(name));
  return el("div", { class: "file" }, canvas || name, remove);
}

const dataUrl = (blob) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });

async function partFor({ name, picture, document }, blob) {
  if (!blob) return { type: "text", text: `[${name} is no longer stored.]` };
  if (picture) return { type: "image_url", image_url: { url: await dataUrl(blob) } };
  if (document) return { type: "file", file: { filename: name, file_data: await dataUrl(blob) } };
  const text = await blob.text();
  const fence = (text.match(/`{3,}/g) ?? []).reduce((longest, run) => (run.length < longest.length ? longest : `${run}\``), "```");
  return { type: "text", text: `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}` };
}

// A file as a part of a message, in the API's form.
export const partOf = async (file) => partFor(file, await contents(file));

// The text of the file that `partOf` made this text of, or undefined.
export const unfenced = (name, text) => text.startsWith(name) ? /^:\n(`{3,})\n(.*\n)\1$/s.exec(text.slice(name.length))?.[2] : undefined;
