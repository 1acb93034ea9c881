// What a trial left on disk, to download: checkpoints, artifacts and its own folders.
import { get, url } from "../../lib/api.js";
import { card, empty, facts, fill, h } from "../../lib/dom.js";
import { fileTree } from "../../lib/file-tree.js";
import * as format from "../../lib/format.js";
import { watch } from "../../lib/live.js";
import { download, inPortions } from "../../lib/parts.js";

export default async function (panel, signal, trial) {
  const own = `trials/${trial.id}`;
  const nothing = empty("No files", "Checkpoints, artifacts and the files that the trial writes appear here.");
  const sections = [
    [() => get(`${own}/checkpoints`), bundles("Checkpoints", (all) => checkpoints(all, trial))],
    [() => get(`${own}/artifacts`), bundles("Artifacts", (all) => all.map((one) => artifact(one, own)))],
    [() => get(`${own}/files`, { folder: "work" }), folder("Working files", own, "work")],
    [() => get(`${own}/files`, { folder: "model_dir" }), folder("Artifact directory", own, "model_dir")],
  ];
  const elements = sections.map(([, { element }]) => element);
  for (const element of [nothing, ...elements]) element.hidden = true;
  fill(panel, nothing, elements);
  const draw = (section) => (answer) => {
    section.element.hidden = !section.draw(answer);
    nothing.hidden = elements.some((element) => !element.hidden);
  };
  await Promise.all(sections.map(([load, section]) => watch(trial, load, draw(section), { signal, seconds: 8 })));
}

function checkpoints(all, { metric }) {
  return all.toReversed().map(({ uuid, step, time, validation, metadata, files, is_best }, index) => {
    const score = validation?.[metric];
    return {
      key: uuid,
      name: `Step ${format.count(step)}`,
      tags: [index === 0 && "latest", is_best && "best"],
      remark: score != null && `${metric} ${format.value(score)}`,
      details: { uuid, ...metadata },
      address: (path) => url(`checkpoints/${uuid}/download`, { path }),
      time,
      files,
    };
  });
}

const artifact = ({ name, kind, time, metadata, files, target }, own) => ({
  key: name,
  name,
  tags: [kind],
  remark: target,
  details: { target, ...metadata },
  address: target === null && ((path) => url(`${own}/artifacts/download`, { name, path })),
  time,
  files,
});

/** A list of things that each hold files. A row that has not changed is kept, open or not. */
function bundles(title, describe) {
  const list = h(".bundles");
  let rows = new Map();
  const [show, more] = inPortions(50, (some) => {
    const keyed = some.map((one) => [JSON.stringify(one), one]);
    rows = new Map(keyed.map(([key, one]) => [key, rows.get(key) ?? bundle(one)]));
    fill(list, [...rows.values()]);
  });
  return { element: card(title, list, more), draw: (all) => (show(describe(all)), all.length > 0) };
}

function bundle({ name, tags, remark, details, address, time, files }) {
  const size = Object.values(files).reduce((sum, bytes) => sum + bytes, 0);
  const summary = h(
    "summary",
    h("strong", name),
    tags.map((tag) => tag && h("span.tag", tag)),
    h("span.muted.remark", remark),
    h("span.muted.wide-only", { title: format.moment(time) }, format.ago(time)),
    h("span.size", address && format.bytes(size)),
  );
  const inside = h(".grid", facts(format.leaves(details).map(([key, value]) => [key, format.value(value)])), address && tree(files, address));
  return h(".bundle", h("details", summary, inside), address && download(address(), name));
}

function folder(title, own, name) {
  const address = (path) => url(`${own}/files/download`, { folder: name, path });
  const [body, opened] = [h(".stack"), new Set()];
  return {
    element: card(null, h(".row", h("h2.grow", title), download(address(), title.toLowerCase(), "Download all")), body),
    draw({ total, files }) {
      const listed = Object.keys(files).length;
      fill(body, tree(files, address, opened), listed < total && h("p.muted", `The first ${format.count(listed)} of ${format.count(total, "file")}. A download has them all.`));
      return total > 0;
    },
  };
}

const tree = (files, address, opened) =>
  fileTree(files, {
    opened,
    file: (path, name) => h("a", { href: address(path), download: true }, name),
    beside: (path) => h("a.beside", { href: address(path), download: true, "aria-label": `Download ${path}` }, "Download"),
  });
