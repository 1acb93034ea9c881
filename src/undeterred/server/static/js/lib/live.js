// Keep the view of a trial or an experiment current, and leave a finished one alone.
import { poll } from "./api.js";

export const isLive = ({ state }) => state === "RUNNING" || state === "QUEUED";

/** Call `refresh` while `subject` runs, and once more when it has stopped. */
export function whileLive(subject, refresh, options) {
  let wasLive = isLive(subject);
  poll(async () => {
    const live = isLive(subject);
    if (live || wasLive) await refresh();
    wasLive = live;
  }, options);
}

/** Draw what `load` gives: now, and again whenever it changes. */
export async function watch(subject, load, draw, { signal, seconds = 4 }) {
  let drawn = null;
  const refresh = async () => {
    const answer = await load();
    const text = JSON.stringify(answer);
    if (text === drawn || signal.aborted) return;
    drawn = text;
    await draw(answer);
  };
  whileLive(subject, refresh, { signal, seconds });
  await refresh();
}

/** Keep `subject` itself current, for all who hold it. Returns a function that does so at once. */
export function keepCurrent(subject, load, onChange) {
  const refresh = async () => onChange(Object.assign(subject, await load()));
  whileLive(subject, refresh);
  poll(() => isLive(subject) || refresh(), { seconds: 20 }); // It may be resumed from elsewhere.
  return refresh;
}

/** Like `fill`, but a child that would look the same stays, with its focus, scroll and selection. */
export function redraw(holder, ...children) {
  const wanted = children.flat().filter(Boolean);
  wanted.forEach((child, index) => {
    const old = holder.children[index];
    if (!old) holder.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  [...holder.children].slice(wanted.length).forEach((old) => old.remove());
  return holder;
}
