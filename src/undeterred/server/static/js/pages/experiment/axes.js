// Turn a hyperparameter's values into an axis: linear, logarithmic or of categories.
import * as format from "../../lib/format.js";

const MOST_TICKS = 12;

/**
 * `place(trial)` is a trial's coordinate, between `low` and `high`, or null if it has none.
 * `ticks` are pairs of a coordinate and its label. `valueOf(trial)` is undefined for none.
 */
export function axisOf(name, trials, valueOf, isLogarithmic = false) {
  const values = trials.map(valueOf).filter((value) => value !== undefined);
  const scale = values.every(Number.isFinite) ? numeric(values, isLogarithmic) : categorical(values);
  const place = (trial) => (valueOf(trial) === undefined ? null : scale.coordinate(valueOf(trial)));
  return { name, valueOf, place, varies: new Set(values.map(labelOf)).size > 1, ...scale };
}

export const labelOf = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function numeric(values, isLogarithmic) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const wouldPileUp = most >= 100 * least && values.filter((value) => value <= most / 10).length >= values.length / 2;
  const isLog = least > 0 && (isLogarithmic || wouldPileUp);
  const coordinate = isLog ? Math.log10 : Number;
  const distinct = [...new Set(values)];
  const marked = distinct.length <= 4 ? distinct : (isLog ? logTicks : linearTicks)(least, most, distinct.every(Number.isInteger));
  const ticks = marked.map((value) => [coordinate(value), format.value(value)]);
  return { kind: isLog ? "log" : "linear", coordinate, low: coordinate(least), high: coordinate(most), ticks };
}

function linearTicks(least, most, areWhole) {
  const rough = Math.max((most - least) / 6, Number(areWhole));
  const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((one) => one >= rough);
  const first = Math.ceil(least / step);
  return Array.from({ length: Math.floor(most / step) - first + 1 }, (_, index) => (first + index) * step);
}

function logTicks(least, most, areWhole) {
  const decades = Math.log10(most / least);
  if (decades < 1) return linearTicks(least, most, areWhole);
  const powers = Array.from({ length: Math.ceil(decades) + 2 }, (_, index) => Math.floor(Math.log10(least)) + index);
  const round = powers.flatMap((power) => (decades < 3 ? [1, 2, 5] : [1]).map((digit) => Number(`${digit}e${power}`)));
  return thinned(round.filter((value) => least <= value && value <= most));
}

function categorical(values) {
  const labels = [...new Set(values.map(labelOf))].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const places = new Map(labels.map((label, index) => [label, index]));
  return { kind: "categorical", coordinate: (value) => places.get(labelOf(value)), low: 0, high: labels.length - 1, ticks: thinned([...labels.entries()]) };
}

const thinned = (ticks) => ticks.filter((_, index) => index % Math.ceil(ticks.length / MOST_TICKS) === 0);
