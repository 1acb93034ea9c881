// A window onto a trial's log, which may hold millions of lines.
import { get, newestOnly } from "../../lib/api.js";
import { afterTyping, empty, fill, h, select, toast } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { whileLive } from "../../lib/live.js";
import * as state from "../../lib/state.js";
import { styled } from "./terminal.js";

const PAGE_LINES = 500;
const MOST_LINES = 4000;
const MOST_CHARACTERS = 20000;
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

export default async function (panel, signal, trial) {
  const lines = h(".log-lines");
  let cursor = 0;
  let isReplacing = false;

  const filters = () => ({ search: state.get("search"), rank: state.get("rank"), stream: state.get("stream") });
  const load = newestOnly((where) => get(`trials/${trial.id}/logs`, { limit: PAGE_LINES, ...filters(), ...where }));
  const rows = (page) => page.lines.map((line) => row(line, state.get("search")));
  const idOf = (element) => Number(element.dataset.id);
  const toEnd = () => (frame.scrollTop = frame.scrollHeight);
  const reported = (action) => (event) => action(event).catch((error) => toast(error.message));

  /** Replace the window with the end of the log, or the place that `where` names. */
  async function show(where = {}) {
    isReplacing = true;
    const page = await load(where).finally(() => (isReplacing = false));
    const isStart = "after" in where;
    fill(lines, rows(page));
    cursor = page.cursor;
    earlier.hidden = isStart || !page.more;
    later.hidden = isStart ? !page.more : !("before" in where);
    follow.checked = !isStart && later.hidden;
    sayIfEmpty();
    frame.scrollTop = isStart ? 0 : frame.scrollHeight;
  }

  async function showEarlier() {
    follow.checked = false;
    const anchor = lines.firstChild;
    const page = await load({ before: idOf(anchor) });
    const place = anchor.getBoundingClientRect().top;
    lines.prepend(...rows(page));
    earlier.hidden = !page.more;
    while (lines.childElementCount > MOST_LINES) {
      lines.lastChild.remove();
      [cursor, later.hidden] = [idOf(lines.lastChild), false];
    }
    frame.scrollTop += anchor.getBoundingClientRect().top - place;
  }

  async function showLater() {
    const page = await load({ after: cursor });
    if (page.more && follow.checked) return show();
    lines.append(...rows(page));
    [cursor, later.hidden] = [page.cursor, !page.more];
    while (lines.childElementCount > MOST_LINES) {
      lines.firstChild.remove();
      earlier.hidden = false;
    }
    sayIfEmpty();
    if (follow.checked) toEnd();
  }

  async function showInContext(id) {
    state.set({ search: null });
    search.value = "";
    await show({ before: id + 1 });
    const line = lines.lastChild;
    await showLater();
    line?.classList.add("chosen");
    line?.scrollIntoView({ block: "center" });
  }

  function sayIfEmpty() {
    const isFiltered = Object.values(filters()).some(Boolean);
    fill(nothing, !lines.firstChild && (isFiltered ? empty("No line matches") : empty("No output", "What the trial prints appears here.")));
  }

  function onscroll() {
    const isAtEnd = frame.scrollHeight - frame.scrollTop - frame.clientHeight < 24;
    follow.checked = isAtEnd && later.hidden;
  }

  const showSoon = afterTyping(reported(() => show()));
  function choose(changes) {
    state.set(changes);
    showSoon();
  }

  const search = h("input.grow", { type: "search", placeholder: "Search the whole log", "aria-label": "Search the log", maxlength: 1000, value: state.get("search"), oninput: () => choose({ search: search.value }) });
  const rank = h("input.rank", { type: "number", min: 0, placeholder: "all", value: state.get("rank"), oninput: () => rank.validity.valid && choose({ rank: rank.value }) });
  const follow = h("input", { type: "checkbox", onchange: reported(async () => follow.checked && show()) });
  const earlier = h("button.more", { hidden: true, onclick: reported(showEarlier) }, "Earlier lines");
  const later = h("button.more", { hidden: true, onclick: reported(showLater) }, "Later lines");
  const nothing = h("div");
  const onclick = reported(async ({ target }) => target.matches("button.time") && showInContext(idOf(target.parentNode)));
  const frame = h(".log", { tabindex: 0, role: "region", "aria-label": "Log", onscroll, onclick }, earlier, lines, nothing, later);
  const controls = h(
    ".row",
    search,
    h("label.inline", "Rank", rank),
    select("Stream", [["", "both"], "stdout", "stderr"], state.get("stream"), (stream) => choose({ stream })),
    h("button", { onclick: reported(() => show({ after: 0 })) }, "Go to the start"),
    h("label.inline", follow, "Follow"),
  );
  fill(panel, controls, frame);
  await show();

  // Someone who is reading keeps their place, and is offered what has come since.
  async function catchUp() {
    if (isReplacing || !later.hidden) return;
    if (follow.checked) return showLater();
    later.hidden = !(await get(`trials/${trial.id}/logs`, { ...filters(), after: cursor, limit: 1 })).lines.length && later.hidden;
  }
  whileLive(trial, catchUp, { signal, seconds: 1 });
}

function row({ id, attempt, time, rank, stream, text }, search) {
  const shown = text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}… (${format.count(text.length, "character")})` : text;
  const title = `${new Date(time * 1000).toISOString()}, attempt ${attempt}, ${stream}${search && ". Click to see the lines around it."}`;
  return h(
    "div",
    { class: stream === "stderr" && "stderr", "data-id": id },
    h(search ? "button.time" : "span.time", { title }, clock.format(time * 1000)),
    h("span.time.of-rank", { class: rank > 0 && "other" }, rank !== null && `rank ${rank}`),
    h("span.text", styled(shown).map(([piece, style]) => (style ? h("span", { class: style }, marked(piece, search)) : marked(piece, search)))),
  );
}

function marked(text, search) {
  if (!search) return text;
  const pattern = new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((piece, index) => (index % 2 ? h("mark", piece) : piece));
}
