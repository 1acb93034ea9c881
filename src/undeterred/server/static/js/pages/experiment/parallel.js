// Parallel coordinates, as our own SVG: plotly's need WebGL and eval.
import { fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";

const [HEIGHT, TOP, BOTTOM] = [360, 40, 324];
const [SIDE, LEAST_GAP, GRIP] = [76, 110, 14];
const NO_VALUE = BOTTOM + 24;
const KEY_STEP = 0.05;

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  return fill(element, children);
}

const clamped = (fraction) => Math.min(Math.max(fraction, 0), 1);
const fractionOf = ({ low, high }, coordinate) => (high > low ? (coordinate - low) / (high - low) : 0.5);
const coordinateOf = ({ low, high }, fraction) => (fraction === 1 ? high : low + fraction * (high - low));
const heightOf = (axis, coordinate) => (coordinate === null ? NO_VALUE : BOTTOM - clamped(fractionOf(axis, coordinate)) * (BOTTOM - TOP));
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

/**
 * `brushes` maps an axis's name to the range of coordinates that is kept. Dragging changes it, and
 * `onBrush` is called when the drag is over. Each trial has a `colour`.
 */
export function parallelCoordinates(brushes, onBrush) {
  const element = h(".parallel");
  let [axes, trials, lines, marks] = [[], [], [], []];
  let isDragging = false;

  const isKept = (trial) =>
    axes.every((axis) => {
      const [range, place] = [brushes.get(axis.name), axis.place(trial)];
      return !range || (place !== null && range[0] <= place && place <= range[1]);
    });

  function showBrushes() {
    trials.forEach((trial, index) => lines[index].classList.toggle("dimmed", !isKept(trial)));
    axes.forEach((axis, index) => {
      const [bottom, top] = (brushes.get(axis.name) ?? [null, null]).map((end) => heightOf(axis, end));
      marks[index].setAttribute("y", top);
      marks[index].setAttribute("height", bottom - top);
    });
  }

  function brush(axis, ...fractions) {
    const isWhole = Math.abs(fractions[0] - fractions[1]) >= 1;
    if (!fractions.length || isWhole) brushes.delete(axis.name);
    else brushes.set(axis.name, fractions.sort((a, b) => a - b).map((fraction) => coordinateOf(axis, fraction)));
    showBrushes();
  }

  function drag(axis, { currentTarget: grip, pointerId, clientY: startY }) {
    const fractionAt = (y) => clamped((BOTTOM - y + element.firstChild.getBoundingClientRect().top) / (BOTTOM - TOP));
    isDragging = true;
    brush(axis);
    grip.setPointerCapture(pointerId);
    grip.onpointermove = ({ clientY }) => Math.abs(clientY - startY) > 3 && brush(axis, fractionAt(startY), fractionAt(clientY));
    grip.onlostpointercapture = () => {
      [isDragging, grip.onpointermove] = [false, null];
      onBrush();
    };
  }

  function press(axis, event) {
    const change = { ArrowUp: KEY_STEP, ArrowDown: -KEY_STEP, Escape: 0 }[event.key];
    if (change === undefined) return;
    event.preventDefault();
    const ends = brushes.get(axis.name)?.map((end) => fractionOf(axis, end)) ?? [0, 1];
    ends[event.shiftKey ? 0 : 1] += change;
    brush(axis, ...(change ? ends.map(clamped) : []));
    onBrush();
  }

  function line(trial, xOf) {
    const points = axes.map((axis, index) => `${xOf(index)},${heightOf(axis, axis.place(trial)).toFixed(1)}`);
    const about = axes.map((axis) => `${axis.name}: ${format.value(axis.valueOf(trial)) || "none"}`);
    const path = (kind) => svg("polyline", { class: kind, points: points.join(" ") });
    const title = svg("title", {}, [`Trial ${trial.id}`, ...about].join("\n"));
    return svg("a", { href: `trials/${trial.id}`, tabindex: -1, style: `color: ${trial.colour}` }, title, path("drawn"), path("reach"));
  }

  function upright(axis, index, x, room) {
    const side = index === axes.length - 1 ? 1 : -1;
    const tick = (y, label) => svg("text", { class: "tick", x: 7 * side, y, "text-anchor": side > 0 ? "start" : "end" }, shortened(label, index && side < 0 ? 16 : 11));
    return svg(
      "g",
      { transform: `translate(${x})` },
      svg("text", { class: "name", y: 18 }, svg("title", {}, axis.name), shortened(axis.name, Math.floor(Math.min(room, 2 * SIDE) / 7) - (axis.kind === "log" ? 4 : 0)), axis.kind === "log" && svg("tspan", {}, " log")),
      svg("line", { y1: TOP, y2: BOTTOM }),
      axis.ticks.map(([coordinate, label]) => tick(heightOf(axis, coordinate), label)),
      trials.some((trial) => axis.place(trial) === null) && tick(NO_VALUE, "none"),
      marks[index],
      svg("rect", {
        class: "grip",
        ...{ x: -GRIP, y: TOP - 10, width: 2 * GRIP, height: BOTTOM - TOP + 20 },
        ...{ tabindex: 0, role: "application", "data-axis": axis.name },
        "aria-label": `Range of ${axis.name}. Up and down move its top, with Shift its bottom, and Escape clears it.`,
        onpointerdown: (event) => drag(axis, event),
        onkeydown: (event) => press(axis, event),
      }),
    );
  }

  function draw() {
    const gaps = Math.max(axes.length - 1, 1);
    const gap = Math.max((element.clientWidth - 2 * SIDE) / gaps, LEAST_GAP);
    const xOf = (index) => Math.floor(SIDE + index * gap);
    const focused = element.contains(document.activeElement) && document.activeElement.dataset.axis;
    lines = trials.map((trial) => line(trial, xOf));
    marks = axes.map(() => svg("rect", { class: "brush", x: -6, width: 12, rx: 3 }));
    const size = { width: xOf(gaps) + SIDE, height: HEIGHT, class: trials.length > 100 ? "crowded" : "" };
    // The best come last, and so lie on top.
    fill(element, svg("svg", size, svg("g", { "aria-hidden": true }, lines.toReversed()), axes.map((axis, index) => upright(axis, index, xOf(index), gap))));
    showBrushes();
    [...element.querySelectorAll(".grip")].find((grip) => grip.dataset.axis === focused)?.focus({ preventScroll: true });
  }

  new ResizeObserver(() => element.isConnected && draw()).observe(element);
  return {
    element,
    isKept,
    /** Nothing moves under a drag. */
    show(givenAxes, givenTrials) {
      if (isDragging) return;
      if (givenAxes === axes) return showBrushes();
      [axes, trials] = [givenAxes, givenTrials];
      draw();
    },
  };
}
