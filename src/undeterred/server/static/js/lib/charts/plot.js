// Draw with plotly.js, in the page's theme and at the element's size.
import { Refusal } from "../api.js";
import { h } from "../dom.js";

export const COLOURS = 10;
const AXIS = {
  automargin: true,
  gridcolor: "var(--line)",
  linecolor: "var(--strong-line)",
  zeroline: false,
};
const LAYOUT = {
  paper_bgcolor: "rgba(0,0,0,0)",
  plot_bgcolor: "rgba(0,0,0,0)",
  colorway: Array.from({ length: COLOURS }, (_, index) => colour(index)),
  font: { color: "var(--muted)", family: "var(--font)", size: 11 },
  hoverlabel: { bgcolor: "var(--surface)", bordercolor: "var(--strong-line)", font: { color: "var(--text)" } },
  margin: { l: 44, r: 12, t: 12, b: 28 },
  showlegend: false,
  xaxis: AXIS,
  yaxis: AXIS,
};
const CONFIG = { displayModeBar: false, showTips: false, showAxisRangeEntryBoxes: false };

const figures = new WeakMap();
let library = null;

/** For CSS, and for any colour in a figure, where `plot` looks up the theme's variables. */
export function colour(index) {
  return `var(--series-${index % COLOURS})`;
}

/** Plotly reads tags in any text, and `%{…}` in templates. */
export const escape = (text) => String(text).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

/** Draw or redraw. The element needs a height, such as the class `plot` gives it if it has none. */
export async function plot(element, traces, layout = {}, config = {}) {
  figures.set(element, { traces, layout, config });
  await (library ??= loadLibrary());
  element.classList.add("plot");
  await draw(element);
  sizes.observe(element);
  return element;
}

function loadLibrary() {
  return new Promise((onload, onerror) => document.head.append(h("script", { src: "static/plotly.min.js", onload, onerror }))).catch(() => {
    library = null; // The next drawing tries again.
    throw new Refusal("The server does not answer.", 0);
  });
}

/** Free what a chart holds, once it has left the page for good. */
export function erase(element) {
  sizes.unobserve(element);
  if (figures.delete(element)) window.Plotly?.purge(element);
}

function draw(element) {
  if (!figures.has(element)) return null;
  const { traces, layout, config } = figures.get(element);
  const size = (figures.get(element).size = sizeOf(element));
  const style = getComputedStyle(document.documentElement);
  const whole = merged(LAYOUT, { ...layout, ...size });
  return Plotly.react(element, themed(traces, style), themed(whole, style), { ...CONFIG, ...config });
}

const sizeOf = (element) => ({ width: element.clientWidth, height: element.clientHeight });

const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const [before, now] = [figures.get(target)?.size, sizeOf(target)];
    if (!target.isConnected) erase(target);
    else if (now.width && (now.width !== before?.width || now.height !== before?.height)) draw(target);
  }
});

addEventListener("themechange", () => document.querySelectorAll(".plot").forEach(draw));

function merged(defaults, given) {
  if (defaults?.constructor !== Object || given?.constructor !== Object) return given;
  const entries = Object.entries(given).map(([key, value]) => [key, merged(defaults[key], value)]);
  return { ...defaults, ...Object.fromEntries(entries) };
}

/** Only under keys for styles, since a user's text may look like a variable too. */
function themed(value, style, key = "") {
  const isStyle = /color|family/.test(key);
  if (Array.isArray(value)) {
    return isStyle || value[0]?.constructor === Object ? value.map((item) => themed(item, style, key)) : value;
  }
  if (value?.constructor === Object) {
    return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, themed(item, style, name)]));
  }
  const variable = isStyle && /^var\((--[\w-]+)\)$/.exec(value);
  return variable ? style.getPropertyValue(variable[1]).trim() : value;
}
