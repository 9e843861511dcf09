// The reading time of each screen. It counts only while the page is visible, and survives a reload and an undo.
import { readStorage, writeStorage } from "./storage.js";

const STORAGE_KEY = `endosynth time ${location.pathname}`;
const SAVE_INTERVAL_MS = 1000; // a phone can discard a tab without firing any event

let activeScreen = null;
let startTime = null;

const readTotals = () => JSON.parse(readStorage(STORAGE_KEY) ?? "{}");

function saveElapsedTime() {
  const now = performance.now();
  if (startTime !== null) {
    const totals = readTotals();
    totals[activeScreen] = (totals[activeScreen] ?? 0) + now - startTime;
    writeStorage(STORAGE_KEY, JSON.stringify(totals));
  }
  startTime = activeScreen === null || document.hidden ? null : now;
}

export function startStopwatch(screen) {
  stopStopwatch();
  activeScreen = screen;
  saveElapsedTime();
}

export function stopStopwatch() {
  saveElapsedTime();
  activeScreen = null;
  startTime = null;
}

export function getElapsedSeconds(screen) {
  saveElapsedTime();
  return Math.round(readTotals()[screen] ?? 0) / 1000;
}

document.addEventListener("visibilitychange", saveElapsedTime);
addEventListener("pagehide", saveElapsedTime);
setInterval(saveElapsedTime, SAVE_INTERVAL_MS);
