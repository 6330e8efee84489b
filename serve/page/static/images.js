// Decodes, scales and draws images in the browser.

import { el } from "./dom.js";

const SENT_AS_IS = /^image\/(png|jpeg|webp|gif|bmp)$/;
// Every request carries all of a chat's images, so one that is over LARGE_BYTES is scaled to LARGE_SIDE.
const LARGE_BYTES = 2 << 20;
const LARGE_SIDE = 2560;

export function paint(canvas, bitmap, side) {
  const scale = Math.min(1, side / Math.max(bitmap.width, bitmap.height));
  [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map((length) => Math.ceil(length * scale));
  Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" }).drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas;
}

// Gives the image in a size and format to send, or null if the browser cannot decode it.
export async function sendable(image) {
  let bitmap;
  try {
    bitmap = await createImageBitmap(image);
  } catch {
    return null;
  }
  if (image.size <= LARGE_BYTES && SENT_AS_IS.test(image.type)) return image;
  const type = image.type === "image/jpeg" ? "image/jpeg" : "image/webp"; // which keeps transparency
  return new Promise((resolve) => paint(el("canvas"), bitmap, LARGE_SIDE).toBlob(resolve, type, 0.92));
}
