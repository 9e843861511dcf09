// Loading, displaying and enlarging the images of a screen.
import { fetchBlob } from "./http.js";

const MIN_ZOOM_FACTOR = 1.6; // relative to the image's width on the page
const viewports = [...document.querySelectorAll(".viewport")];
const overlay = document.querySelector("#overlay");
const zoomDialog = document.querySelector("#zoom");
const zoomImage = zoomDialog.querySelector("img");
const blobsByScreen = new Map(); // screen index -> promise of one blob for each tile

export const isGrid = viewports.length > 1;

export function fetchImages(screen) {
  if (!blobsByScreen.has(screen)) {
    const blobs = Promise.all(viewports.map((_, tile) => fetchBlob(`${location.pathname}/image/${screen}/${tile}`)));
    blobs.catch(() => blobsByScreen.delete(screen)); // so that the next call retries
    blobsByScreen.set(screen, blobs);
  }
  blobsByScreen.delete(screen - 3); // the previous, the current and the next screen stay cached
  return blobsByScreen.get(screen);
}

// Returns decoded <img> elements, which appear without delay.
export async function decodeImages(blobs) {
  return Promise.all(blobs.map(async (blob, tile) => {
    const image = new Image();
    image.src = URL.createObjectURL(blob);
    image.alt = isGrid ? `Image ${tile + 1}` : "The image to classify";
    image.draggable = false;
    await image.decode();
    return image;
  }));
}

export function showImages(images) {
  hideImages("");
  images.forEach((image, tile) => viewports[tile].replaceChildren(image));
}

export function hideImages(message) {
  zoomDialog.close();
  zoomImage.removeAttribute("src");
  for (const image of document.querySelectorAll(".viewport img")) {
    URL.revokeObjectURL(image.src);
    image.remove();
  }
  overlay.textContent = message;
}

export function enlargeImage(tile) {
  const image = viewports[tile].querySelector("img");
  if (!image) return;
  const aspectRatio = image.naturalWidth / image.naturalHeight;
  const width = Math.max(Math.min(innerWidth, innerHeight * aspectRatio), MIN_ZOOM_FACTOR * image.clientWidth);
  zoomImage.src = image.src;
  zoomImage.style.width = `${Math.floor(width)}px`;
  zoomImage.style.aspectRatio = aspectRatio;
  zoomDialog.showModal();
  const { scrollWidth, clientWidth, scrollHeight, clientHeight } = zoomDialog;
  zoomDialog.scrollTo((scrollWidth - clientWidth) / 2, (scrollHeight - clientHeight) / 2);
}

document.querySelectorAll(".enlarge").forEach((button, tile) => {
  button.addEventListener("click", () => enlargeImage(tile));
});
if (!isGrid) viewports[0].addEventListener("click", () => enlargeImage(0));
zoomDialog.addEventListener("click", (event) => {
  if (event.detail < 2) zoomDialog.close(); // the second click of a double click must not close it again
});
