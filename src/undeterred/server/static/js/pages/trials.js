import { fill, h, setTitle } from "../lib/dom.js";
import { trialTable } from "../lib/trial-table.js";

export default async function (main) {
  setTitle("Trials");
  const list = trialTable();
  fill(main, h("h1", "Trials"), list);
  await list.ready;
}
