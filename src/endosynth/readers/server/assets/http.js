// Requests with an inactivity timeout. Without one, a phone that loses its network can wait for minutes.
const INACTIVITY_TIMEOUT_MS = 12_000;

export class HttpError extends Error {
  constructor(status, detail) {
    super(detail ?? `The server responded with status ${status}.`);
    this.status = status;
    this.detail = detail;
  }
}

// Every received chunk restarts the timeout, so that a slow download is not mistaken for a stalled one.
export async function fetchBlob(url, options = {}) {
  const controller = new AbortController();
  let timer;
  const restartTimeout = () => {
    clearTimeout(timer);
    timer = setTimeout(() => controller.abort(), INACTIVITY_TIMEOUT_MS);
  };
  restartTimeout();
  try {
    const response = await fetch(url, { ...options, signal: controller.signal });
    const reader = response.body.getReader();
    const chunks = [];
    for (let result = await reader.read(); !result.done; result = await reader.read()) {
      restartTimeout();
      chunks.push(result.value);
    }
    const blob = new Blob(chunks, { type: response.headers.get("content-type") ?? "" });
    if (response.ok) return blob;
    const detail = blob.type === "application/json" ? JSON.parse(await blob.text()).detail : undefined;
    throw new HttpError(response.status, detail);
  } finally {
    clearTimeout(timer);
  }
}

// Sends a GET request, or a POST request if there is a `body`.
export async function requestJson(url, body) {
  const blob = await fetchBlob(url, body && { method: "POST", body: JSON.stringify(body) });
  return JSON.parse(await blob.text());
}

export function describeError(error) {
  return error.detail ?? "The study cannot be reached. Check your connection, and try again.";
}
