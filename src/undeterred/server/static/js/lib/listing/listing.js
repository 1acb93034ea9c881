// A live list of experiments or trials, which the server filters, sorts and pages.
import { Refusal, get, newestOnly, poll, url } from "../api.js";
import { empty, fill, h } from "../dom.js";
import { count } from "../format.js";
import * as state from "../state.js";
import { table } from "../table.js";
import { columnChooser } from "./column-chooser.js";
import { valueColumn } from "./columns.js";
import { FACETS, chosenFacets, facets } from "./facets.js";
import { chosenFilter, filterBox } from "./filter-box.js";
import { ticks } from "./ticks.js";

const PAGE = 50;
const IDLE_SECONDS = 10;
// The API leaves an empty parameter to its default, so "no columns" is a blank.
const NO_COLUMNS = " ";

/**
 * `noun` is "experiment" or "trial". `layout(values, offset)` puts the columns of chosen values
 * among the others. `defaults` may have `sort` and `columns`. `nothing` shows if there are no rows.
 */
export function listing({ noun, layout, trialOf, nothing, note, experimentId, defaults = {}, signal }) {
  const path = `${noun}s`;
  const filter = filterBox(choose, note);
  const ticked = ticks(trialOf);
  const grid = table(`List of ${path}`, { onSort });
  const [menus, warnings, instead, range] = [h("div"), h(".stack.tight"), h(".card"), h("span.muted", { role: "status" })];
  const turn = (label, by) => h("button", { onclick: () => choose({ page: page() + by > 1 && page() + by }) }, label);
  const [previous, next] = [turn("Previous", -1), turn("Next", 1)];
  const download = h("a.button", { download: true, title: "Download all that match" }, "CSV");
  const footer = h(".row", range, h(".row.end", previous, next));
  let shown = null;
  let due = 0;

  const page = () => Math.min(Math.max(Math.floor(state.get("page")) || 1, 1), 1e6);
  const isNarrowed = () => ["filter", ...(experimentId ? [] : FACETS)].some((key) => state.get(key));
  const selection = () => ({
    ...(experimentId ? { experiment_id: experimentId } : chosenFacets()),
    filter: chosenFilter(),
    sort: state.get("sort", defaults.sort),
    columns: state.get("columns", defaults.columns),
  });
  const load = newestOnly(() => get(path, { ...selection(), limit: PAGE, offset: (page() - 1) * PAGE }));

  function choose(changes) {
    state.set({ page: null, ...changes });
    return reload();
  }

  function onSort(field) {
    choose({ sort: selection().sort === field ? `-${field}` : field });
  }

  function chooseColumns(names) {
    choose({ columns: names && (names.join() || NO_COLUMNS), page: state.get("page") });
  }

  async function reload() {
    element.setAttribute("aria-busy", true);
    due = Infinity; // Until it is answered, and for good if what was asked is at fault.
    try {
      await refresh();
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      filter.complain(error.message);
      if (error.status !== 400) due = 0;
    }
    element.removeAttribute("aria-busy");
  }

  async function refresh() {
    const answer = await load();
    const rows = answer[path];
    if (signal?.aborted) return;
    if (!rows.length && page() > 1) return choose({ page: answer.total > PAGE && Math.ceil(answer.total / PAGE) });
    const isLive = rows.length ? rows.some((row) => ["RUNNING", "QUEUED"].includes(row.state)) : !isNarrowed();
    due = Date.now() + (isLive ? 0 : IDLE_SECONDS * 1000);
    shown = answer;
    show(rows, (page() - 1) * PAGE);
  }

  function show(rows, offset) {
    const values = shown.columns.map((field) => valueColumn(field, rows));
    grid.show([ticked.column(), ...layout(values, offset)], rows, selection().sort);
    ticked.mark(grid);
    filter.complain(null);
    say(warnings, shown.warnings.map((warning) => h("p.notice", warning)));
    const part = shown.total > PAGE ? `${count(offset + 1)}–${count(offset + rows.length)} of ` : "";
    say(range, [h("span", part + count(shown.total, noun))]);
    previous.hidden = next.hidden = shown.total <= PAGE;
    [previous.disabled, next.disabled] = [offset === 0, offset + rows.length >= shown.total];
    download.href = url(`${path}.csv`, { ...selection(), columns: shown.columns.join() || NO_COLUMNS });
    grid.hidden = footer.hidden = !rows.length;
    instead.hidden = rows.length > 0;
    say(instead, [isNarrowed() ? unmatched : nothing]);
  }

  async function showMenus() {
    if (!experimentId) fill(menus, await facets(choose));
  }

  function clear() {
    filter.input.value = "";
    choose(Object.fromEntries(["filter", ...FACETS].map((key) => [key, null])));
    showMenus();
  }

  const unmatched = empty(`No ${path} match`, null, h("button", { onclick: clear }, "Clear the filters"));
  const chooser = columnChooser(experimentId, () => shown?.columns ?? [], chooseColumns);
  const toolbar = h(".row", filter.controls, experimentId ? null : menus, h(".row.tools", chooser, download));
  const element = h(".stack.listing", toolbar, filter.problem, warnings, grid, instead, footer, ticked.element);
  grid.hidden = instead.hidden = footer.hidden = true;
  element.ready = Promise.all([reload(), showMenus()]);
  poll(() => Date.now() >= due && refresh(), { signal });
  return element;
}

/** Only if it is news, as a screen reader reads every change out. */
function say(element, children) {
  const isSame = children.length === element.children.length && children.every((child, at) => child.isEqualNode(element.children[at]));
  if (!isSame) fill(element, children);
}
