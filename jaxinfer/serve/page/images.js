// The images that go with the next message: picked, pasted or dropped, and made small enough to be saved with it.

import { button, byId, element, onButtons } from "./dom.js";
import { toast } from "./notices.js";
import { served } from "./panel.js";

const LONGEST_SIDE = 2048;
const QUALITY = 0.92;

const [tray, picker] = ["attached", "image-files"].map(byId);
let attached = [];
let reading = 0;

export const isImage = (url) => typeof url === "string" && url.startsWith("data:image/");
export const thumbnail = (src) => element("img", { src, alt: "Attached image" });
export const isReadingImages = () => reading > 0;
export const hasImages = () => attached.length > 0;

/** Undefined if there are none, so that a message is saved without the field. */
export function takeImages() {
  const taken = attached;
  show([]);
  return taken.length ? taken : undefined;
}

function show(images) {
  attached = images;
  tray.hidden = !images.length;
  const removable = (url) => element("li", {}, thumbnail(url), button("detach", "×", { ariaLabel: "Remove image" }));
  tray.replaceChildren(...images.map(removable));
}

async function shrunk(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/webp", QUALITY);
}

async function attach(files) {
  if (!served.takesImages) return toast("This model reads only text.");
  reading++;
  for (const file of files) {
    await shrunk(file).then(
      (url) => show([...attached, url]),
      () => toast(`${file.name} is not an image that this browser can read.`),
    );
  }
  reading--;
}

function receive(event, { files, types }) {
  // What is copied from a spreadsheet comes as text, and as a picture of that text.
  if (!files.length || (event.type === "paste" && types.includes("text/plain"))) return;
  event.preventDefault();
  attach([...files]);
}

onButtons(tray, {
  detach: (pressed) => show(attached.toSpliced([...tray.children].indexOf(pressed.parentNode), 1)),
});
byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach([...picker.files]);
  picker.value = "";
});
byId("input").addEventListener("paste", (event) => receive(event, event.clipboardData));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => receive(event, event.dataTransfer));
