// Files as folders that open. A folder's rows are made only when it does.
import { fill, h } from "./dom.js";
import * as format from "./format.js";
import { inPortions } from "./parts.js";

/**
 * `sizes` has each file's size by its path. `file(path, name)` gives a file's link, and
 * `beside(path)` what follows a folder's name. `opened` holds the paths of the open folders.
 */
export function fileTree(sizes, { file, beside = () => null, opened = new Set() }) {
  function rows(entries, prefix) {
    const list = h("ul.file-tree");
    const [show, more] = inPortions(200, (some) => fill(list, some.map(([name, inside]) => row(prefix + name, name, inside))));
    const children = Map.groupBy(entries, ([path]) => path.slice(prefix.length).match(/^[^/]*\/?/)[0]);
    show([...children].sort(([a], [b]) => b.endsWith("/") - a.endsWith("/") || a.localeCompare(b, "en", { numeric: true })));
    return [list, more];
  }

  function row(path, name, inside) {
    const size = h("span.size", format.bytes(inside.reduce((sum, [, bytes]) => sum + bytes, 0)));
    if (!name.endsWith("/")) return h("li.entry", file(path, name), size);
    const contents = h("div", opened.has(path) && rows(inside, path));
    const ontoggle = ({ target }) => {
      opened[target.open ? "add" : "delete"](path);
      if (target.open && !contents.firstChild) fill(contents, rows(inside, path));
    };
    return h("li", h("details", { open: opened.has(path), ontoggle }, h("summary.entry", h("span", name), beside(path), size), contents));
  }

  return h("div", rows(Object.entries(sizes), ""));
}
