// The invitation page. It enrolls a new reader, and sends a returning reader to their own link.
import { describeError, requestJson } from "./http.js";
import { readStorage, writeStorage } from "./storage.js";

const TOKEN_BYTES = 18;
const TOKEN_KEY = `endosynth ${location.pathname}`;
const form = document.querySelector("form");
const resumePanel = document.querySelector("#resume");
let previousReaderToken = null; // set when a different person takes part in the same browser

const getReaderUrl = (token) => `../read/${encodeURIComponent(token)}`;

function generateToken() {
  const bytes = crypto.getRandomValues(new Uint8Array(TOKEN_BYTES));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

// The token is stored before it is sent, so that a retry or a second tab enrolls the same reader.
function getOrCreateToken() {
  const storedToken = readStorage(TOKEN_KEY);
  if (storedToken && storedToken !== previousReaderToken) return storedToken;
  const token = generateToken();
  writeStorage(TOKEN_KEY, token);
  return token;
}

function showForm(isVisible) {
  form.hidden = !isVisible;
  resumePanel.hidden = isVisible;
}

async function offerResume(token) {
  resumePanel.querySelector("a").href = getReaderUrl(token);
  showForm(false);
  try {
    await requestJson(`${getReaderUrl(token)}/state`);
  } catch (error) {
    if (error.status === 404) showForm(true); // the enrollment never reached the server
  }
}

async function enrollReader(event) {
  event.preventDefault();
  const startButton = form.querySelector("button");
  const { role, experience, consent } = form.elements;
  const token = getOrCreateToken();
  startButton.disabled = true;
  try {
    const body = { role: role.value, experience: experience.value, consent: consent.checked, token };
    await requestJson(location.pathname, body);
    location.replace(getReaderUrl(token));
  } catch (error) {
    document.querySelector("#error").textContent = describeError(error);
    startButton.disabled = false;
  }
}

form.addEventListener("submit", enrollReader);
document.querySelector("#new-reader").addEventListener("click", () => {
  previousReaderToken = readStorage(TOKEN_KEY);
  showForm(true);
});

const storedToken = readStorage(TOKEN_KEY);
if (storedToken) offerResume(storedToken);
else showForm(true);
