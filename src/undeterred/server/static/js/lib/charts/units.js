// The units of the machine's measurements, and of elapsed time.
import * as format from "../format.js";

const UNITS = {
  "bytes per second": { ending: "bytes_per_second", suffix: "B/s", text: (value) => `${format.bytes(value)}/s` },
  bytes: { ending: "bytes", suffix: "B", text: format.bytes },
  percent: { ending: "percent", suffix: "%", text: (value) => `${Number(value.toFixed(1))}%` },
};
const ROUND_SECONDS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30]
  .concat([1, 2, 5, 10, 15, 30].map((minutes) => minutes * 60))
  .concat([1, 2, 3, 6, 12].map((hours) => hours * 3600));
const DAY = 86400;

/** A user's own series has none, whatever it is called. */
export const unitOf = ({ group, name }) =>
  group === "system" ? Object.keys(UNITS).find((unit) => name.endsWith(UNITS[unit].ending)) : undefined;

export const valueText = (value, unit) => (UNITS[unit]?.text ?? format.value)(value);

/** An axis with a unit spans at least 0 to 5, so that an idle disk is not measured in millibytes. */
export function valueTicks(unit) {
  if (!unit) return { exponentformat: "e" };
  const tickformat = unit === "percent" ? "" : ".3~s";
  return { ticksuffix: UNITS[unit].suffix, tickformat, rangemode: "tozero", autorangeoptions: { include: 5 } };
}

export const placeText = (x, axis) => (axis === "time" ? `After ${clock(x < 60 ? x : Number(x.toFixed(1)))}` : `Step ${format.count(Math.round(x))}`);

/** About `count` round places between `start` and `end`. Steps are never split. */
export function placeTicks([start, end], axis, count) {
  const least = (end - start) / count;
  const gap = axis === "time" ? (ROUND_SECONDS.find((round) => round >= least) ?? DAY * roundUp(least / DAY)) : roundUp(least);
  const first = Math.ceil(start / gap);
  const tickvals = Array.from({ length: Math.floor(end / gap) - first + 1 }, (_, index) => (first + index) * gap || 0);
  const notation = gap >= 1000 && end / gap < 100 ? "compact" : "standard";
  const steps = new Intl.NumberFormat("en", { notation, maximumFractionDigits: 3 });
  return { tickvals, ticktext: tickvals.map(axis === "time" ? clock : steps.format) };
}

function roundUp(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

function clock(seconds) {
  if (seconds < 0) return `-${clock(-seconds)}`;
  const parts = { d: Math.floor(seconds / DAY), h: Math.floor(seconds / 3600) % 24, m: Math.floor(seconds / 60) % 60 };
  const given = Object.entries({ ...parts, s: Number((seconds % 60).toFixed(3)) }).filter(([, amount]) => amount);
  return given.map(([unit, amount]) => amount + unit).join(" ") || "0s";
}
