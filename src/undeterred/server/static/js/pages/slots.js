import { get, poll } from "../lib/api.js";
import { fill, h, setTitle } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { CREATED, ID, PROJECT, STATE, named } from "../lib/listing/columns.js";
import { table } from "../lib/table.js";

const STATES = { free: ["Free", "completed"], held: ["In use", "running"], "used outside": ["Used outside the queue", "paused"] };
const RUNNING = [
  ID,
  { label: "Name", cell: (experiment) => named(`experiments/${experiment.id}`, experiment) },
  STATE,
  { label: "Trials", number: true, cell: (experiment) => format.count(experiment.trial_count) },
  PROJECT,
  { label: "User", cell: (experiment) => experiment.user },
  CREATED,
];

export default async function (main) {
  setTitle("Slots");
  const summary = h("p.muted");
  const slots = section("Slots");
  const queue = section("Queue", "Nothing is waiting for a slot.");
  const running = section("Running experiments", "Nothing is running.");

  async function refresh() {
    const query = { state: "RUNNING", columns: " ", limit: 200 };
    const [uses, { experiments }] = await Promise.all([get("slots"), get("experiments", query)]);
    const [present, waiting] = [uses.filter((use) => use.slot), uses.filter((use) => !use.slot)];
    const holder = ({ experiment_id: id, purpose }) =>
      id ? h("a.name", { href: `experiments/${id}` }, experiments.find((one) => one.id === id)?.name ?? purpose) : withCode(purpose);
    const who = [{ label: "For", cell: holder }, { label: "User", cell: (use) => use.user }];
    slots.show([{ label: "Slot", cell: (use) => h("span.mono", use.slot) }, { label: "State", cell: stateOf }, ...who], present);
    queue.show([{ label: "Place", cell: (_, at) => at + 1 }, ...who, { label: "Slots needed", cell: (use) => use.amount }], waiting);
    running.show(RUNNING, experiments);
    summary.textContent = summaryOf(present, waiting);
  }

  await refresh();
  fill(main, h(".row.title", h("h1", "Slots and queue"), summary), h(".halves", slots.element, queue.element), running.element);
  poll(refresh);
}

function section(title, otherwise) {
  const [grid, none] = [table(title), h("p.card.muted", otherwise)];
  function show(columns, rows) {
    grid.show(columns, rows).hidden = !rows.length;
    none.hidden = rows.length > 0;
  }
  return { element: h("section.stack.part", h("h2", title), grid, none), show };
}

/** A command comes between backticks. */
const withCode = (text) => text?.split("`").map((part, at) => (at % 2 ? h("code", part) : part));

function stateOf({ state, amount }) {
  const [word, tone] = STATES[state];
  return [h("span.badge", { class: tone }, word), amount && amount < 1 && h("span.muted", ` ${Math.round(amount * 100)}%`)];
}

function summaryOf(present, waiting) {
  const all = new Set(present.map((use) => use.slot));
  const free = present.filter((use) => use.state === "free").length;
  const kind = present[0].slot.startsWith("cpu") ? "CPU core" : "GPU";
  return `${free} of ${format.count(all.size, kind)} free, ${waiting.length} waiting`;
}
