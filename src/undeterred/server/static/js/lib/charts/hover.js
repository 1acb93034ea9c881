// Say what every line reads at the point that the pointer is nearest to.
import { fill, h } from "../dom.js";
import { swatch } from "./legend.js";
import { placeText, valueText } from "./units.js";

const MOST_ROWS = 10;
const GAP = 14;
const tip = h(".chart-tip", { hidden: true, role: "tooltip" });
document.body.append(tip);

export function hideTip() {
  tip.hidden = true;
}

/** `event` is plotly's. With many lines, those that pass closest to the point are listed. */
export function showTip({ points: [point], event }, readings, { axis, unit }) {
  const rows = point.customdata ? [] : readings.flatMap((reading) => rowAt(reading, point));
  const distance = (row) => (row.line.key === point.data.meta.line ? -1 : Math.abs(row.value - point.y));
  const nearest = rows.toSorted((a, b) => distance(a) - distance(b)).slice(0, MOST_ROWS);
  fill(
    tip,
    h("strong", placeText(point.x, axis)),
    point.customdata && h("p", point.customdata),
    nearest.sort((a, b) => b.value - a.value).map((row) => rowElement(row, point, { axis, unit })),
    rows.length > MOST_ROWS && h("p.muted", `and ${rows.length - MOST_ROWS} more`),
  );
  tip.hidden = false;
  const fitsRight = event.clientX + GAP + tip.offsetWidth < document.documentElement.clientWidth;
  tip.style.left = `${Math.max(fitsRight ? event.clientX + GAP : event.clientX - GAP - tip.offsetWidth, 0)}px`;
  tip.style.top = `${Math.min(event.clientY + GAP, innerHeight - tip.offsetHeight - GAP)}px`;
}

function rowAt({ line, x, value, spread, trials, isSmoothed }, point) {
  const reaches = x.some((place) => place <= point.x) && x.some((place) => place >= point.x);
  if (!reaches && (line.key !== point.data.meta.line || !x.length)) return [];
  const index = nearestIndex(x, point.x);
  if (spread) return { line, x: x[index], value: value[index], spread: spread[index], trials: trials[index] };
  // A step may hold several values, and the pointer is at one of them.
  const [curve] = line.curves;
  const own = nearestIndex(curve.x, point.x);
  const isPointedAt = line.key === point.data.meta.line && curve.value.includes(point.y);
  const raw = isPointedAt ? { x: point.x, value: point.y } : { x: curve.x[own], value: curve.value[own] };
  return { line, ...raw, smoothed: isSmoothed ? value[index] : null };
}

function nearestIndex(places, x) {
  return places.reduce((best, place, index) => (Math.abs(place - x) < Math.abs(places[best] - x) ? index : best), 0);
}

function rowElement({ line, x, value, spread, trials, smoothed }, point, { axis, unit }) {
  const notes = [
    smoothed != null && `smoothed ${valueText(smoothed, unit)}`,
    trials && `n = ${trials}`,
    x !== point.x && placeText(x, axis).toLowerCase(),
  ];
  return h(
    ".reading",
    { class: line.key === point.data.meta.line && "nearest" },
    swatch(line.colour),
    h("span.label", line.label),
    h("span.number", valueText(value, unit), trials > 1 && ` ± ${valueText(spread, unit)}`),
    h("span.muted", notes.filter(Boolean).join(", ")),
  );
}
