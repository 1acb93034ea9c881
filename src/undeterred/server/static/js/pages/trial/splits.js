// Which samples a trial trained and validated on, and whether any were in both.
import { get, url } from "../../lib/api.js";
import { empty, fill, h } from "../../lib/dom.js";
import * as format from "../../lib/format.js";
import { watch } from "../../lib/live.js";
import { download } from "../../lib/parts.js";
import { plainTable } from "../../lib/table.js";

export default async function (panel, signal, trial) {
  const address = (name) => url(`trials/${trial.id}/splits/download`, { name });
  const draw = (splits) => fill(panel, splits.length ? view(splits, address) : noSplits());
  await watch(trial, () => get(`trials/${trial.id}/splits`), draw, { signal, seconds: 20 });
}

const noSplits = () => empty("No splits", "The ids of the samples in each part of the data appear here.", h("pre", 'run.log_split("train", ids)'));

function view(splits, address) {
  const leaks = splits.flatMap((one, index) =>
    splits.slice(index + 1).filter((other) => one.overlap[other.name]).map((other) => `${one.name} and ${other.name} share ${format.count(one.overlap[other.name], "sample")}.`),
  );
  const hasDatasets = splits.some(({ dataset }) => dataset);
  const others = splits.length > 1 ? splits : [];
  const headings = [h("th", "Split"), h("th.number", "Samples"), hasDatasets && h("th", "Dataset"), others.map(({ name }) => h("th.number", `Also in ${name}`)), h("th.number", download(address(), "every split", "All as CSV"))];
  const row = ({ name, size, dataset, dataset_length, overlap }) =>
    h(
      "tr",
      h("th", { scope: "row" }, name),
      h("td.number", format.count(size)),
      hasDatasets && h("td", dataset, dataset_length > 0 && h("span.muted", ` ${Math.round((100 * size) / dataset_length)}% of ${format.count(dataset_length)}`)),
      others.map((other) => (other.name === name ? h("td") : shared(overlap[other.name]))),
      h("td.number", download(address(name), name, "CSV")),
    );
  return [leaks.length > 0 && h("p.notice", leaks.join("\n")), plainTable("Splits", headings, splits.map(row))];
}

function shared(count) {
  if (count === null) return h("td.number.muted", { title: "Their ids refer to different datasets." }, "unknown");
  return h("td.number", { class: count ? "leak" : "muted" }, format.count(count));
}
