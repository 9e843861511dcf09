// The input lock and the keyboard shortcuts of the reading page.
import { enlargeImage, isGrid } from "./images.js";

// Longer than a double tap or a repeated key press, which would otherwise answer the next screen unseen.
const INPUT_DELAY_MS = 600;
const form = document.querySelector("form");
const scales = [...form.querySelectorAll(".scale")];
const tiles = [...form.querySelectorAll(".tile")];
let unlockTimer;

const isLocked = () => document.body.dataset.locked === "true";
const isEmpty = (scale) => !scale.querySelector(":checked");
const findByKey = (container, key) => container.querySelector(`[data-key="${CSS.escape(key)}"]`);

export function lockInput() {
  clearTimeout(unlockTimer);
  document.body.dataset.locked = true;
}

export function unlockInputAfterDelay() {
  lockInput();
  unlockTimer = setTimeout(() => { document.body.dataset.locked = false; }, INPUT_DELAY_MS);
}

export function focusForm() {
  form.focus({ preventScroll: true });
}

// A digit acts on the focused scale. If no scale has the focus, it toggles a tile or fills the first empty scale.
function handleDigit(digit) {
  const scale = document.activeElement.closest(".scale") ?? (isGrid ? null : scales.find(isEmpty));
  const control = findByKey(scale ?? form.querySelector(".stage"), digit);
  if (!control) return;
  control.focus();
  control.click();
  if (!scale) return;
  if (isGrid) focusForm();
  else scales.slice(scales.indexOf(scale) + 1).find(isEmpty)?.querySelector("input").focus();
}

function handleKeyDown(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("textarea")) return;
  const isRetry = event.target.matches("#retry") && !event.repeat;
  if ((isLocked() || event.repeat) && !isRetry) {
    if (key === "enter" || key === " " || (isLocked() && key.startsWith("arrow"))) event.preventDefault();
    return;
  }
  if (isLocked()) return;
  const openDialog = document.querySelector("dialog[open]");
  if (openDialog) {
    if (key === "z" && openDialog.id === "zoom") openDialog.close();
  } else if (key === "enter" && !event.target.matches("button, a")) {
    event.preventDefault();
    document.querySelector("#next")?.click();
  } else if (key === "z") {
    enlargeImage(Math.max(0, tiles.indexOf(event.target.closest(".tile"))));
  } else if (/^\d$/.test(key)) {
    handleDigit(key);
  } else {
    findByKey(document, key)?.click();
  }
}

// This listener runs in the capture phase, so that no control receives a click during the lock.
function handleClick(event) {
  if (isLocked() && !event.target.closest("#retry, #zoom")) {
    event.preventDefault();
    event.stopPropagation();
  }
}

document.addEventListener("keydown", handleKeyDown);
document.addEventListener("click", handleClick, { capture: true });
// In a grid, the digits select tiles again after the confidence is set with a pointer.
form.addEventListener("click", (event) => {
  if (isGrid && event.detail > 0 && event.target.closest(".scale")) focusForm();
});
