// Turn lines and their curves into what plotly draws.
import * as format from "../format.js";
import { meanAndSpread, smoothed } from "./statistics.js";
import { placeTicks, valueTicks } from "./units.js";

const FEW_POINTS = 40;
const FAINT = 0.28;
const PIXELS_PER_TICK = 75;
const SYMBOLS = { NaN: "x", Infinity: "triangle-up", "-Infinity": "triangle-down" };
// Marks sit on an axis of their own, from 0 at the bottom to 1 at the top.
const MARK_AXIS = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
const CROSSHAIR = { showspikes: true, spikemode: "across", spikedash: "dot", spikethickness: 1, spikecolor: "var(--muted)" };
const MARK = { mode: "markers", yaxis: "y2", cliponaxis: false, hoverinfo: "none" };

/**
 * Each of `lines` has its `curves`. Also returns `readings`, the numbers behind each line, and
 * `warnings` of values that have no place on it.
 */
export function figure(lines, milestones, { axis, isLog, smoothing, zoom, unit, width }) {
  const curves = lines.flatMap((line) => line.curves);
  const extent = extentOf(curves.flatMap((curve) => [...curve.x, ...curve.not_finite.map((mark) => mark.x)]));
  const range = zoom?.x ?? padded(extent);
  const isShown = (x) => x >= range[0] && x <= range[1];
  const readings = lines.map((line) => ({ line, ...readingOf(line, smoothing) }));
  const marks = milestones.map((one) => ({ ...one, x: axis === "time" ? one.seconds : one.step })).filter(({ x }) => isShown(x));
  const style = { range, isCrowded: lines.length > 12 };
  const traces = [
    ...readings.flatMap((reading) => backdrop(reading, style, isLog)),
    ...readings.map((reading) => ({ ...stroke(reading, reading.line.colour, style), hoverinfo: "none", meta: { line: reading.line.key } })),
    ...lines.flatMap(notFinite),
    ...milestoneMarks(marks),
  ];
  const yRange = zoom?.y && (isLog ? zoom.y[0] > 0 && zoom.y.map(Math.log10) : zoom.y);
  const layout = {
    plot_bgcolor: "var(--surface)", // The crosshair is edged with it.
    hovermode: "closest",
    hoverdistance: -1,
    margin: { l: 48, r: 14, t: 10, b: 24 },
    shapes: marks.filter(({ kind }) => kind === "restart").map(({ x }) => rule(x)),
    xaxis: {
      type: "linear",
      range: [...range],
      showline: true,
      showgrid: false,
      ticks: "outside",
      ticklen: 4,
      tickcolor: "var(--strong-line)",
      layer: "below traces",
      ...CROSSHAIR,
      ...placeTicks(range, axis, Math.max(width / PIXELS_PER_TICK, 3)),
    },
    yaxis: {
      type: isLog ? "log" : "linear",
      nticks: 7,
      minorloglabels: "complete",
      showline: false,
      ticklabelstandoff: 4,
      ...valueTicks(unit),
      ...(yRange ? { range: [...yRange] } : { autorange: true }),
    },
    yaxis2: MARK_AXIS,
  };
  return { traces, layout, readings, range, warnings: warnings(curves, isLog) };
}

function readingOf({ curves }, smoothing) {
  if (curves.length > 1) return meanAndSpread(curves.map((curve) => smoothed(curve, smoothing)));
  const [curve] = curves;
  if (!smoothing) return { x: curve.x, value: curve.value };
  return { ...smoothed(curve, smoothing), isSmoothed: true };
}

/** Behind an average go the points themselves, so that it cannot hide a spike. */
function backdrop({ line, x, value, spread, isSmoothed }, style, isLog) {
  if (!spread && !isSmoothed) return [];
  const raw = line.curves.map((curve) => ({
    ...stroke(curve, line.colour, { ...style, isCrowded: true }),
    opacity: FAINT,
    hoverinfo: "none",
    meta: { line: line.key },
  }));
  if (!spread) return raw;
  const floor = isLog ? extentOf(line.curves.flatMap((curve) => curve.value).filter((one) => one > 0))[0] : -Infinity;
  const edge = (sign) => within({ x, value: value.map((mean, index) => Math.max(mean + sign * spread[index], floor)) }, style.range);
  const [upper, lower] = [edge(1), edge(-1)];
  const outline = { x: [...upper.x, ...lower.x.toReversed()], y: [...upper.y, ...lower.y.toReversed()] };
  return [{ ...outline, mode: "none", fill: "toself", fillcolor: line.colour, opacity: 0.16, hoverinfo: "skip" }, ...raw];
}

function stroke(curve, color, { range, isCrowded }) {
  const { x, y, points } = within(curve, range);
  const hasDots = points <= (isCrowded ? 1 : FEW_POINTS) || x.filter((place) => place === null).length > points / 10;
  return {
    x,
    y,
    mode: hasDots ? "lines+markers" : "lines",
    line: { color, width: isCrowded || points > 500 ? 1.2 : 1.7, simplify: false },
    marker: { color, size: points === 1 ? 7 : points <= FEW_POINTS ? 4.5 : 2.5 },
  };
}

/**
 * The points that the part of a line in `range` needs, so that the other axis fits just those.
 * Where steps go back, the line breaks.
 */
function within({ x, value }, [start, end]) {
  const crosses = (a, b) => b >= a && a <= end && b >= start;
  const kept = { x: [], y: [], points: 0 };
  x.forEach((place, index) => {
    if (!crosses(place, place) && !crosses(x[index - 1], place) && !crosses(place, x[index + 1])) return;
    if (place < kept.x.at(-1)) [kept.x, kept.y].forEach((column) => column.push(null));
    kept.x.push(place);
    kept.y.push(value[index]);
    kept.points += 1;
  });
  return kept;
}

function notFinite({ curves, colour, label }) {
  const marks = curves.flatMap((curve) => curve.not_finite);
  if (!marks.length) return [];
  return {
    ...MARK,
    x: marks.map((mark) => mark.x),
    y: marks.map((mark) => (mark.value === "-Infinity" ? 0.03 : 0.97)),
    customdata: marks.map(({ value, points }) => `${label}: ${value}${points > 1 ? `, and ${format.count(points - 1)} more just after` : ""}`),
    marker: { symbol: marks.map((mark) => SYMBOLS[mark.value]), size: 9, color: colour, line: { color: "var(--bad)", width: 1 } },
    meta: { marks: "not finite" },
  };
}

function milestoneMarks(marks) {
  const looks = {
    checkpoint: { text: "Checkpoint", y: 0, marker: { symbol: "diamond", size: 7, color: "var(--good)" } },
    restart: { text: "Restarted or resumed", y: 1, marker: { symbol: "triangle-right", size: 8, color: "var(--warning)" } },
  };
  return [...Map.groupBy(marks, (mark) => mark.kind)].map(([kind, some]) => ({
    ...MARK,
    x: some.map((mark) => mark.x),
    y: some.map(() => looks[kind].y),
    customdata: some.map(() => looks[kind].text),
    marker: looks[kind].marker,
    meta: { marks: kind },
  }));
}

const rule = (x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: "var(--warning)", width: 1, dash: "dot" } });

function warnings(curves, isLog) {
  const kinds = Map.groupBy(curves.flatMap((curve) => curve.not_finite), (mark) => mark.value);
  const counts = [...kinds].map(([kind, marks]) => `${format.count(marks.reduce((total, mark) => total + mark.points, 0))} ${kind}`);
  const dropsSome = isLog && curves.some((curve) => curve.value.some((value) => value <= 0));
  return dropsSome ? [...counts, "≤ 0 not shown"] : counts;
}

function extentOf(numbers) {
  if (!numbers.length) return [0, 1];
  return [numbers.reduce((a, b) => Math.min(a, b)), numbers.reduce((a, b) => Math.max(a, b))];
}

function padded([start, end]) {
  const margin = (end - start) * 0.02 || Math.max(1, Math.abs(start) * 1e-9);
  return [start - margin, end + margin];
}
