// The user's images: reading, sending and showing them.

import { $, fromTemplate } from "./dom.js";

const SERVED_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every request carries all of a conversation's images, in a body of 16 MiB by default.
const MAX_BYTES = 2 * 2 ** 20;
const MAX_SIDE = 2048;

/** Gives a Blob that the server can read. It rejects if the file is no image. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  if (SERVED_TYPES.includes(file.type) && file.size <= MAX_BYTES) {
    return new Blob([await file.arrayBuffer()], { type: file.type }); // the file may change
  }
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
}

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

const shown = new WeakMap(); // by container: its array of Blobs, which is replaced and never changed

export function showImages(container, images, onRemove) {
  if (shown.get(container) === images) return;
  shown.set(container, images);
  const thumbnails = images.map((blob, index) => {
    const thumbnail = fromTemplate("thumbnail");
    const [image, button] = [$("img", thumbnail), $("button", thumbnail)];
    image.alt = `Image ${index + 1}`;
    image.src = URL.createObjectURL(blob);
    image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
    button.setAttribute("aria-label", `Remove image ${index + 1}`);
    if (onRemove) button.addEventListener("click", () => onRemove(blob));
    else button.remove();
    return thumbnail;
  });
  container.replaceChildren(...thumbnails);
}
