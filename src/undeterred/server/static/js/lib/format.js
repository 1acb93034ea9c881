// Values as short text.

/** Any JSON value. Numbers keep four digits; give a cell the whole value as its title. */
export function value(given) {
  if (given == null) return "";
  if (typeof given === "object") return JSON.stringify(given);
  if (typeof given !== "number" || !Number.isFinite(given)) return String(given);
  if (Number.isInteger(given) && Math.abs(given) < 1e15) return String(given);
  const rounded = Number(given.toPrecision(4));
  return Math.abs(given) < 1e-4 || Math.abs(given) >= 1e6 ? rounded.toExponential() : String(rounded);
}

export const count = (number, noun = "") =>
  `${number.toLocaleString("en")}${noun && ` ${noun}${number === 1 ? "" : "s"}`}`;

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${Number(seconds.toPrecision(2))} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  const hours = Math.floor(minutes / 60);
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

export const moment = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

export function ago(seconds) {
  const minutes = Math.floor((Date.now() / 1000 - seconds) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(seconds * 1000).toLocaleDateString(undefined, { dateStyle: "medium" });
}

/** Nested sections as pairs of a dotted name and a value. */
export const leaves = (section, prefix = "") =>
  Object.entries(section).flatMap(([key, item]) =>
    item?.constructor === Object && Object.keys(item).length ? leaves(item, `${prefix}${key}.`) : [[prefix + key, item]],
  );
