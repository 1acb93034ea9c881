// A chart's zoom, `{x, y}` with a range for each, as the URL keeps it and as the user changes it.

export const KEYS_HELP = "Drag or press + and - to zoom, and the arrows to move. Double-click or press 0 to reset.";

// An entry is "x0_x1_y0_y1_key", where the y are blank if that axis fits the data.
const keyOf = (entry) => entry.split("_").slice(4).join("_");
const isRange = ([start, end]) => Number.isFinite(end - start) && end - start > Math.abs(end) * 1e-12;

export function readZoom(choices, key) {
  const entry = choices.getAll("zoom").find((one) => keyOf(one) === key) ?? "";
  const numbers = entry.split("_", 4).map(parseFloat);
  const [x, y] = [numbers.slice(0, 2), numbers.slice(2)].map((range) => (isRange(range) ? range : null));
  return x || y ? { x, y } : null;
}

export function writeZoom(choices, key, zoom) {
  const others = choices.getAll("zoom").filter((one) => keyOf(one) !== key);
  const spelt = (range) => range?.map((end) => Number(end.toPrecision(12))) ?? ["", ""];
  choices.set({ zoom: [...others, (zoom?.x || zoom?.y) && [...spelt(zoom.x), ...spelt(zoom.y), key].join("_")] });
}

/** The zoom after plotly's account of a drag. */
export function dragged(changes, layout, zoom) {
  const moved = (axis) => Object.keys(changes).some((name) => name.startsWith(`${axis}.range`));
  const y = layout.yaxis.type === "log" ? layout.yaxis.range.map((power) => 10 ** power) : layout.yaxis.range;
  return { x: moved("xaxis") ? layout.xaxis.range : zoom?.x, y: moved("yaxis") ? y : zoom?.y };
}

/** The zoom after a key, which is undefined if the key means nothing. */
export function pressed(key, [start, end]) {
  if (key === "0" || key === "Escape") return null;
  const shares = { "+": [1, -1], "=": [1, -1], "-": [-2, 2], ArrowLeft: [-1, -1], ArrowRight: [1, 1] }[key];
  const quarter = (end - start) / 4;
  return shares && { x: [start + shares[0] * quarter, end + shares[1] * quarter] };
}
