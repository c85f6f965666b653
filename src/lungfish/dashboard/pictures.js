// From an image file to what the chat sends and shows. A canvas shows it, so the page's policy allows no new source.

const SERVERS_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every turn sends the chat's images again, and a request has a limit. No model reads more pixels than these.
const MOST_BYTES = 2 * 2 ** 20;
const MOST_PIXELS = 2048 * 2048;
const THUMBNAIL_SIDE = 320;

function scaled(source, scale) {
  const [width, height] = [source.width, source.height].map((side) => Math.max(1, Math.round(side * Math.min(1, scale))));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  // On white, as the server lays out what is transparent.
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(source, 0, 0, width, height);
  return canvas;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

/** Throws unless the browser can decode the file. */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file);
  try {
    const { width, height } = bitmap;
    const url =
      SERVERS_TYPES.includes(file.type) && file.size <= MOST_BYTES
        ? await dataUrl(file)
        : scaled(bitmap, Math.sqrt(MOST_PIXELS / (width * height))).toDataURL("image/jpeg", 0.92);
    return { name: file.name, url, small: scaled(bitmap, THUMBNAIL_SIDE / Math.max(width, height)) };
  } finally {
    bitmap.close();
  }
}

export const thumbnail = ({ name, small }) => Object.assign(scaled(small, 1), { role: "img", ariaLabel: name, title: name });
