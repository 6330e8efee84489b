// Images and text files. A message holds {id, name, picture}, and the database holds the contents.

import * as database from "./database.js";
import { button, el } from "./dom.js";
import { warn } from "./local.js";
import { state } from "./state.js";
import { newId } from "./tree.js";

const IMAGES = /^image\/(png|jpeg|webp|gif|bmp)$/;
const MAX_TEXT_BYTES = 8 << 20;
// Every request carries all of a chat's images, so one that is over LARGE_BYTES is scaled to LARGE_SIDE.
const LARGE_BYTES = 2 << 20;
const LARGE_SIDE = 2560;
const THUMBNAIL_SIDE = 448;

const unsaved = new Map();

export async function keep(name, blob) {
  const file = { id: newId(), name, picture: blob.type.startsWith("image/") };
  const record = { id: file.id, type: blob.type, bytes: await blob.arrayBuffer() };
  await database.put("files", record).catch((error) => {
    unsaved.set(file.id, record);
    warn(error);
  });
  return file;
}

// Deletes the files that no message holds. Another tab may have sent one from its copy of a draft.
export function discard(files) {
  const messages = [...state.chats.values()].flatMap((chat) => chat.messages);
  const held = new Set(messages.flatMap((message) => message.files ?? []).map(({ id }) => id));
  return Promise.all(files.map(({ id }) => held.has(id) || database.remove("files", id))).catch(warn);
}

async function contents({ id, name }) {
  const record = unsaved.get(id) ?? (await database.get("files", id));
  if (!record) throw new Error(`The browser no longer holds ${name}.`);
  return new Blob([record.bytes], { type: record.type });
}

export async function readText(file) {
  const bytes = await file.arrayBuffer();
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw new Error("it is not UTF-8 text");
  }
}

const decode = (picture) => createImageBitmap(picture).catch(() => Promise.reject(new Error("the image is damaged")));

export async function shrink(picture) {
  if (picture.size <= LARGE_BYTES) return picture;
  const canvas = paint(el("canvas"), await decode(picture), LARGE_SIDE);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92));
}

// Checks and stores a file that the user handed in.
export async function attach(file) {
  if (IMAGES.test(file.type)) {
    const picture = await shrink(file);
    if (picture === file) await decode(file); // a large one was checked as it was scaled
    return keep(file.name, picture);
  }
  if (file.size > MAX_TEXT_BYTES) throw new Error(`it is over ${MAX_TEXT_BYTES >> 20} MiB`);
  const text = await readText(file);
  if (text.includes("\0")) throw new Error("it is not UTF-8 text");
  return keep(file.name, new Blob([text]));
}

function paint(canvas, bitmap, side) {
  const scale = Math.min(1, side / Math.max(bitmap.width, bitmap.height));
  [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map((length) => Math.ceil(length * scale));
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas;
}

// An image is drawn on a canvas, so that the page's policy need allow no source of images.
// With an `action`, the chip has a button that runs it to remove the file.
export function chip(file, action) {
  const remove = action && button(action, "×", { "aria-label": `Remove ${file.name}`, "data-id": file.id });
  const name = el("span", {}, file.name);
  if (!file.picture) return el("div", { class: "file" }, name, remove);
  const canvas = el("canvas", { role: "img", "aria-label": file.name, title: file.name, width: 0, height: 0 });
  contents(file).then(createImageBitmap).then((bitmap) => paint(canvas, bitmap, THUMBNAIL_SIDE), () => canvas.replaceWith(name));
  return el("div", { class: "file" }, canvas, remove);
}

const dataUrl = (blob) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });

// A message's content as the API takes it. Files come before the text, so that an edit finds them in the cache.
export async function contentOf({ content, files = [] }) {
  const [images, texts] = [[], []];
  for (const file of files) {
    const blob = await contents(file);
    if (file.picture) images.push({ type: "image_url", image_url: { url: await dataUrl(blob) } });
    else texts.push(fenced(file.name, await blob.text()));
  }
  const text = [...texts, content].filter(Boolean).join("\n\n");
  return images.length ? [...images, ...(text ? [{ type: "text", text }] : [])] : text;
}

function fenced(name, text) {
  const fence = (text.match(/`{3,}/g) ?? []).reduce((longest, run) => (run.length < longest.length ? longest : `${run}\``), "```");
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}
