// Cut a user's plotly figure down to what draws without requests, scripts or WebGL.

// Maps fetch their tiles and outlines. 3D, parcoords and splom need WebGL.
const DRAWABLE = new Set(
  `scatter bar box violin histogram histogram2d histogram2dcontour heatmap contour image pie funnel funnelarea
  waterfall ohlc candlestick sunburst treemap icicle sankey indicator table parcats scatterpolar barpolar
  scatterternary scattersmith carpet scattercarpet contourcarpet`.split(/\s+/),
);
const WITHOUT_WEBGL = new Map([["scattergl", "scatter"], ["scatterpolargl", "scatterpolar"]]);
// Pictures have addresses, and controls can change the figure into anything.
const REFUSED = { images: "background pictures", updatemenus: "buttons", sliders: "sliders" };
// The page has its own theme and size, and the rest belong to traces that are not drawn.
const IGNORED = /^(template|width|height|(geo|map|mapbox|scene)\d*)$/;
// Any tag but these could carry a link or a style.
const UNSAFE_TAG = /<(?!\/?(?:b|i|em|br|sub|sup|extra) ?\/?>)(?!=?$)/gi;

/** `leftOut` names what the user should be told is missing. */
export function confined({ data, layout, frames }) {
  const typed = data.map((trace) => ({ ...trace, type: WITHOUT_WEBGL.get(trace?.type) ?? trace?.type ?? "scatter" }));
  const settings = Object.entries(layout ?? {});
  const leftOut = [
    ...typed.filter(({ type }) => !DRAWABLE.has(type)).map(({ type }) => `${type} traces`),
    ...settings.filter(([key]) => Object.hasOwn(REFUSED, key)).map(([key]) => REFUSED[key]),
    ...(frames?.length ? ["animation"] : []),
  ];
  const kept = inert(Object.fromEntries(settings.filter(([key]) => !Object.hasOwn(REFUSED, key) && !IGNORED.test(key))));
  if (kept.title) kept.margin = { t: 40, ...kept.margin };
  return { traces: inert(typed.filter(({ type }) => DRAWABLE.has(type))), layout: kept, leftOut: [...new Set(leftOut)] };
}

function inert(value) {
  if (typeof value === "string") return value.replace(UNSAFE_TAG, "&lt;");
  if (Array.isArray(value)) return value.map(inert);
  if (value === null || typeof value !== "object") return value;
  const entries = Object.entries(value).filter(([key]) => key !== "__proto__");
  return Object.fromEntries(entries.map(([key, item]) => [key, inert(item)]));
}
