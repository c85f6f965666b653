// The images that wait to go with the next message. They are pasted, dropped or picked.

import { $, element, setText } from "./dom.js";
import { readPicture, thumbnail } from "./pictures.js";

let pictures = [];
let reading = 0;
let blindModel = null;

export const isEmpty = () => pictures.length === 0;

/** Whether a message must wait. The page says why. */
export const holdsBack = () => reading > 0 || (blindModel !== null && !isEmpty());

/** The name of the chosen model if it does not see, or else null. */
export function setBlindModel(name) {
  blindModel = name;
  explain();
}

export function take() {
  const taken = pictures;
  setText($("tray-error"), "");
  hold([]);
  return taken;
}

export const putBack = (taken) => hold([...taken, ...pictures]);

function hold(wanted) {
  pictures = wanted;
  $("tray").replaceChildren(...pictures.map(item));
  explain();
}

function item(picture) {
  const remove = Object.assign(element("button.quiet", "×"), { type: "button", ariaLabel: `Remove ${picture.name}` });
  remove.addEventListener("click", () => {
    hold(pictures.filter((other) => other !== picture));
    $("prompt").focus();
  });
  return element("li", thumbnail(picture), remove);
}

function explain() {
  const unseen = `${blindModel} does not see images. Remove ${pictures.length > 1 ? "them" : "this one"}, or choose a model that does.`;
  setText($("tray-note"), reading ? "Reading…" : holdsBack() ? unseen : "");
}

async function add(files) {
  const unread = [];
  reading += 1;
  explain();
  $("prompt").focus();
  for (const file of files) {
    try {
      const picture = await readPicture(file);
      hold([...pictures, picture]);
    } catch {
      unread.push(file.name);
    }
  }
  reading -= 1;
  explain();
  setText($("tray-error"), unread.length ? `Cannot read ${unread.join(", ")}. Use a whole PNG, JPEG, WebP or GIF file.` : "");
}

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy text together with a picture of it.
  if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  add([...files]);
});

// Anywhere on the page, since the browser would otherwise open the file in the place of the chat.
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  add([...event.dataTransfer.files]);
});

$("attach").addEventListener("click", () => $("files").click());
$("files").addEventListener("change", () => {
  add([...$("files").files]);
  $("files").value = ""; // Or the same file could not be picked twice.
});
