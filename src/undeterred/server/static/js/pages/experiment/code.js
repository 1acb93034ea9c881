// The code that an experiment runs, as it was when it was submitted.
import { Refusal, get, newestOnly, url } from "../../lib/api.js";
import { card, empty, fill, h } from "../../lib/dom.js";
import { fileTree } from "../../lib/file-tree.js";
import * as format from "../../lib/format.js";
import { download } from "../../lib/parts.js";
import { source } from "../../lib/source.js";
import * as state from "../../lib/state.js";

const MOST_BYTES = 2_000_000;

export default async function (panel, signal, { id, config }) {
  const { files } = await get(`experiments/${id}/code`);
  if (!Object.keys(files).length) return fill(panel, empty("No files", "Its code folder was empty."));
  const address = (path) => url(`experiments/${id}/code/download`, { path });
  const viewer = h("section.card.stack");
  const load = newestOnly(async (path) => (files[path] > MOST_BYTES ? empty("Too large to show", format.bytes(files[path])) : contents(address(path), path)));
  let chosen = Object.hasOwn(files, state.get("file")) ? state.get("file") : entrypoint(Object.keys(files), config);

  async function open(path) {
    chosen = path;
    tree.querySelectorAll("button.file").forEach((button) => button.setAttribute("aria-current", button.dataset.path === path));
    fill(viewer, h(".row", h("h2.grow", path), download(address(path), path)), await load(path).catch((error) => empty("This cannot be shown", error.message)));
  }

  const tree = fileTree(files, {
    opened: new Set([...chosen.matchAll("/")].map(({ index }) => chosen.slice(0, index + 1))),
    file: (path, name) => h("button.file", { "data-path": path, "aria-current": path === chosen, onclick: () => (state.set({ file: path }), open(path)) }, name),
  });
  fill(panel, h(".code-browser", card(null, h(".row", h("h2", "Files"), h("span.end", download(address(), "the code", "Download all"))), tree), viewer));
  await open(chosen);
}

/** The file that the config runs, or else any in Python. */
function entrypoint(paths, config) {
  const words = [config.entrypoint ?? ""].flat().join(" ").split(/[\s:]+/);
  const named = words.flatMap((word) => [word.replace(/^\.\//, ""), `${word.replaceAll(".", "/")}.py`]);
  return named.find((name) => paths.includes(name)) ?? paths.find((path) => path.endsWith(".py")) ?? paths[0];
}

async function contents(address, path) {
  const response = await fetch(address);
  if (!response.ok) throw new Refusal((await response.json()).error, response.status);
  const text = await response.text();
  return text.includes("\0") ? empty("Not text") : source(text, path.split(".").at(-1));
}
