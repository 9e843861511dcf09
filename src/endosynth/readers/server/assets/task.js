// The reading page. The server holds the reader's state, so a reload loses no confirmed answer.
import { describeError, requestJson } from "./http.js";
import { decodeImages, fetchImages, hideImages, isGrid, showImages } from "./images.js";
import { focusForm, lockInput, unlockInputAfterDelay } from "./input.js";
import { getElapsedSeconds, startStopwatch, stopStopwatch } from "./stopwatch.js";

const MIN_DISPLAY_MS = 450; // a timed screen that is interrupted sooner counts as not displayed
const COUNTDOWN_INTERVAL_MS = 200;
const RATING_PREFIX = "rating ";
const CONFLICT_MESSAGES = {
  answer: "That answer was not counted, because the study has moved on in another tab or on another device. "
    + "This is where you are now.",
  undo: "That answer can no longer be undone, because the study has moved on in another tab or on another device.",
};

const getElement = (id) => document.getElementById(id);
const form = document.querySelector("form");
const revealButton = getElement("reveal"); // null without a time limit
const emptyGridDialog = getElement("empty-grid"); // null unless the design is a grid
const screenNoun = isGrid ? "Grid" : "Image";

let state = null; // the server's latest response
let canAnswer = false;
let countdownTimer;
let confirmationTimer;
let displayedScreen = null; // the last timed screen that this page displayed

const sendRequest = (action, body) => requestJson(`${location.pathname}/${action}`, body);

function setCanAnswer(value) {
  canAnswer = value;
  getElement("questions").disabled = !value;
  for (const checkbox of form.querySelectorAll(".tile input")) checkbox.disabled = !value;
}

function startCountdown(seconds) {
  const deadline = performance.now() + 1000 * seconds;
  const updateCountdown = () => {
    const remainingMs = deadline - performance.now();
    getElement("clock").textContent = remainingMs > 0 ? `${Math.ceil(remainingMs / 1000)} s` : "";
    if (remainingMs > 0) countdownTimer = setTimeout(updateCountdown, Math.min(COUNTDOWN_INTERVAL_MS, remainingMs));
    else hideImages("Time is up. Give your answer.");
  };
  updateCountdown();
}

// Until the server has this confirmation, it offers the screen again instead of letting its time run out.
function scheduleDisplayConfirmation(screen) {
  confirmationTimer = setTimeout(() => {
    if (document.hidden) return performAction("state");
    displayedScreen = screen;
    sendRequest("displayed", { screen }).catch(() => {}); // the answer repeats the confirmation
  }, MIN_DISPLAY_MS);
}

function renderProgress() {
  const isFinished = state.screen >= state.screens;
  getElement("progress").max = state.screens;
  getElement("progress").value = state.screen;
  getElement("count").textContent = isFinished ? "Finished" : `${screenNoun} ${state.screen + 1} of ${state.screens}`;
  getElement("clock").textContent = "";
  getElement("undo").disabled = !state.can_undo;
  getElement("done").hidden = !isFinished;
  form.hidden = isFinished;
  if (isFinished) getElement("done").querySelector("h1").focus();
}

async function renderScreen(action) {
  const receiveTime = performance.now();
  const { screen, screens, seconds_left: secondsLeft } = state;
  const blobs = secondsLeft === 0 ? [] : await fetchImages(screen);
  if (screen + 1 < screens) fetchImages(screen + 1);
  if (revealButton && secondsLeft === null) {
    revealButton.hidden = false;
    revealButton.focus({ preventScroll: true });
    return;
  }
  showImages(await decodeImages(blobs));
  setCanAnswer(true);
  focusForm();
  startStopwatch(screen);
  if (!revealButton) return;
  if (action === "reveal") {
    scheduleDisplayConfirmation(screen);
    startCountdown(secondsLeft);
  } else {
    startCountdown(secondsLeft - (performance.now() - receiveTime) / 1000);
  }
}

async function renderState(newState, action) {
  if (newState.screen !== state?.screen) {
    form.reset();
    scrollTo(0, 0);
  }
  state = newState;
  clearTimeout(countdownTimer);
  clearTimeout(confirmationTimer);
  hideImages("");
  setCanAnswer(false);
  if (revealButton) revealButton.hidden = true;
  renderProgress();
  if (state.screen < state.screens) await renderScreen(action);
  unlockInputAfterDelay();
}

function showError(message, retry) {
  getElement("error").textContent = message;
  getElement("retry").hidden = !retry;
  getElement("retry").onclick = retry;
  if (retry) getElement("retry").focus();
}

async function performAction(action, body) {
  showError("", null);
  lockInput();
  stopStopwatch();
  let newState = null;
  try {
    newState = await sendRequest(action, body);
    if (revealButton && newState.screen === displayedScreen && newState.seconds_left === null) {
      newState = await sendRequest("displayed", { screen: displayedScreen });
    }
    await renderState(newState, action);
  } catch (error) {
    if (error.status === 409 && action in CONFLICT_MESSAGES) {
      await performAction("state");
      getElement("error").prepend(`${CONFLICT_MESSAGES[action]} `);
      return;
    }
    const prefix = action === "answer" && !newState ? "Your answer is not saved yet. " : "";
    const isRepeatable = !newState && !(error.status < 500); // a rejected request would be rejected again
    showError(prefix + describeError(error), () => (isRepeatable ? performAction(action, body) : performAction("state")));
  }
}

function submitAnswer(submitter) {
  const formData = new FormData(form);
  const checkboxes = [...form.querySelectorAll(".tile input")];
  const ratings = [...formData].filter(([name]) => name.startsWith(RATING_PREFIX));
  performAction("answer", {
    screen: state.screen,
    revision: state.revision,
    answers: isGrid
      ? checkboxes.map((checkbox) => (checkbox.checked ? "real" : form.dataset.generatedClass))
      : [formData.get("answer") ?? submitter.value],
    confidence: formData.has("confidence") ? Number(formData.get("confidence")) : null,
    ratings: Object.fromEntries(ratings.map(([name, value]) => [name.slice(RATING_PREFIX.length), Number(value)])),
    note: formData.get("note") ?? "",
    seconds: getElapsedSeconds(state.screen),
    displayed: displayedScreen === state.screen,
  });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!canAnswer) return;
  if (isGrid && !form.querySelector(".tile :checked")) {
    emptyGridDialog.showModal();
    unlockInputAfterDelay();
  } else {
    submitAnswer(event.submitter);
  }
});
emptyGridDialog?.addEventListener("click", (event) => {
  if (!event.target.matches("button")) return;
  emptyGridDialog.close();
  if (event.target.id === "confirm-empty") submitAnswer();
  else focusForm();
});
revealButton?.addEventListener("click", () => performAction("reveal", { screen: state.screen }));
getElement("undo").addEventListener("click", () => {
  performAction("undo", { screen: state.screen - 1, revision: state.revision });
});

performAction("state");
