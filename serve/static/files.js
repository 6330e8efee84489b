// Pictures and text files. A message holds {id, name, picture}, and the database holds the contents.

import * as database from "./database.js";
import { el } from "./dom.js";
import { warn } from "./local.js";
import { newId } from "./tree.js";

const PICTURES = /^image\/(png|jpeg|webp|gif|bmp)$/;
const MAX_TEXT_BYTES = 8 << 20;
// Every request carries all of a chat's pictures, so one that is over LARGE_BYTES is scaled to LARGE_SIDE.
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

export const discard = (files) => Promise.all(files.map(({ id }) => database.remove("files", id))).catch(warn);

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

// Checks and stores a file that the user handed in.
export async function attach(file) {
  if (PICTURES.test(file.type)) {
    const bitmap = await createImageBitmap(file).catch(() => Promise.reject(new Error("the picture is damaged")));
    if (file.size <= LARGE_BYTES) return keep(file.name, file);
    const canvas = paint(el("canvas"), bitmap, LARGE_SIDE);
    return keep(file.name, await new Promise((resolve) => canvas.toBlob(resolve, "image/jpeg", 0.92)));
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

// A picture is drawn on a canvas, so that the page's policy need allow no source of images.
export function chip(file, ...buttons) {
  const name = el("span", {}, file.name);
  if (!file.picture) return el("div", { class: "file" }, name, buttons);
  const canvas = el("canvas", { role: "img", "aria-label": file.name, title: file.name, width: 0, height: 0 });
  contents(file).then(createImageBitmap).then((bitmap) => paint(canvas, bitmap, THUMBNAIL_SIDE), () => canvas.replaceWith(name));
  return el("div", { class: "file" }, canvas, buttons);
}

const dataUrl = (blob) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });

// A message's content as the API takes it. Files come before the text, so that an edit finds them in the cache.
export async function contentOf({ content, files = [] }) {
  const [pictures, texts] = [[], []];
  for (const file of files) {
    const blob = await contents(file);
    if (file.picture) pictures.push({ type: "image_url", image_url: { url: await dataUrl(blob) } });
    else texts.push(fenced(file.name, await blob.text()));
  }
  const text = [...texts, content].filter(Boolean).join("\n\n");
  return pictures.length ? [...pictures, ...(text ? [{ type: "text", text }] : [])] : text;
}

function fenced(name, text) {
  const fence = (text.match(/`{3,}/g) ?? []).reduce((longest, run) => (run.length < longest.length ? longest : `${run}\``), "```");
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}
