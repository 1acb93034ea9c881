import { get, mayChange, post } from "../lib/api.js";
import { dialog, field } from "../lib/dialog.js";
import { empty, fill, h, setTitle } from "../lib/dom.js";
import { count } from "../lib/format.js";
import * as state from "../lib/state.js";
import { table, tagsCell, timeCell } from "../lib/table.js";

const COLUMNS = [
  {
    label: "Name",
    cell: ({ id, name, labels, archived }) => [
      h("a.name", { href: `models/${id}` }, name),
      tagsCell(labels),
      archived && h("span.muted", " archived"),
    ],
  },
  { label: "Description", cell: ({ description }) => h("span", { title: description }, description) },
  { label: "Versions", number: true, cell: (model) => count(model.version_count) },
  { label: "Workspace", cell: (model) => model.workspace },
  { label: "Owner", cell: (model) => model.user },
  { label: "Updated", cell: (model) => timeCell(model.updated) },
];

const create = () =>
  dialog({
    title: "New model",
    body: [field("Name", "name", { required: true }), field("Description", "description")],
    action: "Create",
    submit: async (values) => location.assign(`models/${(await post("models", values)).id}`),
  });

export default async function (main) {
  setTitle("Models");
  const models = (await get("models")).sort((a, b) => a.archived - b.archived || b.updated - a.updated);
  const heading = h(".row", h("h1", "Models"), mayChange && h("button.primary.end", { onclick: create }, "New model"));
  if (!models.length) {
    const about = "A model is a name for a line of checkpoints, which are then kept from deletion.";
    const commands = h("pre", "undeterred model create NAME\nundeterred model register-version NAME CHECKPOINT");
    return fill(main, heading, h(".card", empty("No models yet", about, commands)));
  }
  const [grid, none] = [table("Models"), h(".card", empty("No models match"))];

  function show() {
    state.set({ filter: search.value });
    const textOf = ({ name, description, labels }) => [name, description, ...labels].join("\n").toLowerCase();
    const found = models.filter((model) => textOf(model).includes(search.value.trim().toLowerCase()));
    grid.show(COLUMNS, found).hidden = !found.length;
    none.hidden = found.length > 0;
  }

  const words = "Find by name, description or label";
  const search = h("input", { type: "search", value: state.get("filter"), placeholder: words, "aria-label": words, oninput: show });
  fill(main, heading, search, grid, none);
  show();
}
