// Smooth a curve, and sum up several. Each takes and gives `{x, value}`.

const MOST_PLACES = 1000;

/**
 * An exponential moving average, corrected for its start. A curve that the server has thinned is
 * smoothed from its buckets' means, never its extremes, and each mean decays the past as its
 * points would have, so that zooming in does not change the level.
 */
export function smoothed(curve, weight) {
  const { x, value } = curve.means ?? curve;
  let [average, mass] = [0, 0];
  const averages = value.map((next, index) => {
    const kept = weight ** (curve.means?.points[index] ?? 1);
    if (x[index] < x[index - 1]) mass = 0; // Steps have gone back, and a new line begins.
    mass = kept * mass + (1 - kept);
    const share = (1 - kept) / mass;
    return (average = (1 - share) * average + share * next);
  });
  return { x, value: averages };
}

/**
 * The mean, sample standard deviation and count of curves at each of their places. A curve is
 * read between its points along a straight line, and counts for nothing beyond its ends.
 */
export function meanAndSpread(curves) {
  const sorted = curves.map(inOrder).filter(({ x }) => x.length);
  const all = [...new Set(sorted.flatMap(({ x }) => x))].sort((a, b) => a - b);
  const ends = new Set(sorted.flatMap(({ x }) => [x[0], x.at(-1)]));
  const stride = Math.ceil(all.length / MOST_PLACES);
  const x = all.filter((place, index) => index % stride === 0 || ends.has(place));
  const samples = x.map((place) => sorted.map((curve) => valueAt(curve, place)).filter((value) => value !== null));
  const value = samples.map(mean);
  const spread = samples.map((sample, index) => {
    const squares = sample.reduce((total, one) => total + (one - value[index]) ** 2, 0);
    return Math.sqrt(squares / Math.max(sample.length - 1, 1));
  });
  return { x, value, spread, trials: samples.map((sample) => sample.length) };
}

const mean = (numbers) => numbers.reduce((total, one) => total + one, 0) / numbers.length;

/** Values at a repeated place become their mean. */
function inOrder({ x, value }) {
  const byPlace = [...Map.groupBy(value, (_, index) => x[index])].sort(([a], [b]) => a - b);
  return { x: byPlace.map(([place]) => place), value: byPlace.map(([, values]) => mean(values)) };
}

function valueAt({ x, value }, place) {
  if (place < x[0] || place > x.at(-1)) return null;
  let [low, high] = [0, x.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (x[middle] < place) low = middle + 1;
    else high = middle;
  }
  if (x[low] === place) return value[low];
  const share = (place - x[low - 1]) / (x[low] - x[low - 1]);
  return (1 - share) * value[low - 1] + share * value[low];
}
