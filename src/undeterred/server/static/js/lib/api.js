// Call the REST API, and keep a view up to date.
import { toast } from "./dom.js";

export const mayChange = document.querySelector("main").dataset.role !== "viewer";

/** `status` is 0 if the server did not answer. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A list repeats its parameter, and an empty value is left out. */
export function url(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([key, value]) => [value].flat().map((one) => [key, one]));
  const search = String(new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")));
  return `api/v1/${path}${search && "?"}${search}`;
}

export const get = (path, query) => request(url(path, query));

export const post = (path, body = {}) =>
  request(url(path), {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });

let removeWarning = null;

/** An integer that a JavaScript number would round, such as a seed, becomes its digits as text. */
function parsed(text, address) {
  // Curves are large, and their steps must stay numbers to be drawn.
  if (address.startsWith(url("curves"))) return JSON.parse(text);
  if (!/[:,[]-?\d{16,}[,\]}]/.test(text)) return JSON.parse(text); // Which is much faster.
  return JSON.parse(text, (key, value, { source } = {}) =>
    /^-?\d+$/.test(source) && !Number.isSafeInteger(value) && !/step$/.test(key) ? source : value,
  );
}

async function request(address, options) {
  const response = await fetch(address, options).catch(() => {
    throw new Refusal("The server does not answer.", 0);
  });
  if (response.status === 401) location.reload(); // Which shows the login form.
  if (response.ok) {
    removeWarning?.();
    removeWarning = null;
    return response.status === 204 ? null : parsed(await response.text(), address);
  }
  const refusal = await response.json().catch(() => ({ error: response.statusText }));
  throw new Refusal(refusal.error, response.status);
}

/** Whether the server is away. If so, the page reloads on its return, unless `signal` has aborted. */
export async function reloadsOnReturn(signal) {
  const ask = () => get("labels", { limit: 0 });
  const isAway = await ask().then(() => false, () => true);
  if (isAway) poll(() => ask().then(() => location.reload()), { signal });
  return isAway;
}

/** Wrap `load` so that a slow answer cannot overwrite a newer one: it then never settles. */
export function newestOnly(load) {
  let calls = 0;
  return (...values) => {
    const call = ++calls;
    return new Promise((resolve, reject) => {
      load(...values).then(
        (answer) => call === calls && resolve(answer),
        (error) => call === calls && reject(error),
      );
    });
  };
}

/** Call `refresh` every few seconds while the page is in view, until `signal` aborts. */
export function poll(refresh, { seconds = 2, signal } = {}) {
  const tick = async () => {
    if (signal?.aborted) return;
    try {
      if (!document.hidden) {
        // A refresh that a newer request has overtaken never settles.
        await Promise.race([refresh(), new Promise((resolve) => setTimeout(resolve, 15000))]);
      }
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      removeWarning ??= toast(`${error.message} Trying again.`, { seconds: null });
    }
    setTimeout(tick, seconds * 1000);
  };
  setTimeout(tick, seconds * 1000);
}
