import { get, mayChange, post, url } from "../lib/api.js";
import { dialog, field } from "../lib/dialog.js";
import { card, empty, facts, fill, h, setTitle } from "../lib/dom.js";
import * as format from "../lib/format.js";
import { table, tagsCell, timeCell, valueCell } from "../lib/table.js";

const MOST_METRICS = 8;

export default async function (main, id) {
  const path = `models/${id}/versions`;
  const [model, versions] = await Promise.all([get(`models/${id}`), get(path)]);
  const holder = h(".stack");

  const register = () =>
    dialog({
      title: `Add a version to ${model.name}`,
      body: [
        h("p.muted", "A trial's page lists its checkpoints. One that is registered is kept from deletion."),
        field("Checkpoint UUID", "checkpoint_uuid", { required: true, class: "mono" }),
        field("Comment", "comment"),
      ],
      action: "Register",
      async submit({ checkpoint_uuid: uuid, comment }) {
        versions.unshift(await post(path, { checkpoint_uuid: uuid.trim(), comment }));
        fill(holder, versionsOf(model, versions));
      },
    });

  setTitle(model.name);
  const button = mayChange && !model.archived && h("button.primary.end", { onclick: register }, "Register a checkpoint");
  const heading = h(".row", h("h1", model.name), tagsCell(model.labels), model.archived && h("span.badge", "Archived"), button);
  fill(
    main,
    h(".stack.tight", h("a", { href: "models" }, "Models"), heading, model.description && h("p.muted", model.description)),
    fill(holder, versionsOf(model, versions)),
    h(".halves", card("About", about(model)), card("Use it", h("pre", usage(model)))),
  );
}

function versionsOf(model, versions) {
  if (!versions.length) return h(".card", empty("No versions yet", "Register a checkpoint to make the first."));
  const names = new Set(versions.flatMap((version) => Object.keys(version.validation)));
  for (const counter of ["batches", "epochs", "records"]) names.delete(counter); // The step says as much.
  const metric = (name) => ({ label: name, above: "validation", number: true, cell: (row) => valueCell(row.validation[name]) });
  const columns = [
    { label: "Version", cell: ({ number, name }) => [h("strong", `v${number}`), name && ` ${name}`] },
    { label: "Comment", class: "prose", cell: ({ comment, notes }) => [comment, notes && h("p.muted", notes)] },
    ...[...names].slice(0, MOST_METRICS).map(metric),
    { label: "Experiment", cell: (row) => h("a", { href: `experiments/${row.experiment_id}` }, row.experiment_name) },
    { label: "Trial", number: true, cell: (row) => h("a", { href: `trials/${row.trial_id}` }, row.trial_id) },
    { label: "Step", number: true, cell: (row) => format.count(row.step) },
    { label: "Checkpoint", cell: ({ checkpoint_uuid: uuid }) => h("span.mono.muted.uuid", { title: uuid }, uuid) },
    { label: "Registered", cell: (row) => timeCell(row.created) },
    { label: "Files", cell: download },
  ];
  return table(`Versions of ${model.name}`, { keyOf: (row) => row.number }).show(columns, versions);
}

const download = ({ checkpoint_uuid: uuid, number, size }) => [
  h("a", { href: url(`checkpoints/${uuid}/download`), download: true, "aria-label": `Download version ${number}` }, "Download"),
  h("span.muted", ` ${format.bytes(size)}`),
];

const about = (model) =>
  facts([
    ["Workspace", model.workspace],
    ["Owner", model.user],
    ["Created", format.moment(model.created)],
    ...format.leaves(model.metadata).map(([name, value]) => [name, format.value(value)]),
  ]);

const usage = (model) => `from undeterred import client

version = client.get_model(${JSON.stringify(model.name)}).get_version()  # The latest
folder = version.checkpoint.download()`;
