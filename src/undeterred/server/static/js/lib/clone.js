// Edit an experiment's config, and run its code again with it.
import { get, post } from "./api.js";
import { dialog } from "./dialog.js";
import { fill, h } from "./dom.js";

// How the server names a line of the text.
const PLACE = /\bconfig:(\d+)/g;

export async function cloneDialog({ id, name }) {
  const path = `experiments/${id}/clone`;
  const draft = (await get(path)).config;
  const editor = editorOf(draft);
  const hidden = draft.includes("********") && " Secrets are hidden, and are kept if you leave them as they are.";
  dialog({
    title: `Clone ${name}`,
    body: [h("p.muted", "A new experiment runs the same code with this config.", hidden), editor.element],
    action: "Start the clone",
    wide: true,
    explain: editor.explain,
    submit: async ({ config }) => open(await post(path, { config })),
  });
}

function open({ id, warnings }) {
  const submit = () => location.assign(`experiments/${id}`);
  if (!warnings.length) return submit();
  const body = warnings.map((warning) => h("p.notice", warning.replace(PLACE, "Line $1")));
  dialog({ title: `Experiment ${id} has started`, body, action: "Open it", dismiss: "Stay here", submit });
}

function editorOf(draft) {
  const gutter = h(".gutter.mono", { "aria-hidden": true });
  const onscroll = () => (gutter.scrollTop = text.scrollTop);
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && text.form.requestSubmit();
  const attributes = { name: "config", "aria-label": "Config", wrap: "off", spellcheck: "false", required: true };
  const text = h("textarea", { ...attributes, onscroll, onkeydown, oninput: () => number([]) }, draft);

  function number(wrong) {
    fill(gutter, text.value.split("\n").map((_, at) => h("div", { class: wrong.includes(at + 1) && "wrong" }, at + 1)));
    onscroll();
  }

  function goTo(line) {
    const lines = text.value.split("\n");
    const start = lines.slice(0, line - 1).reduce((sum, one) => sum + one.length + 1, 0);
    text.focus();
    text.setSelectionRange(start, start + (lines[line - 1]?.length ?? 0));
    text.scrollTop = (line - 4) * gutter.firstChild.offsetHeight;
  }

  function explain(message) {
    number([...message.matchAll(PLACE)].map(([, line]) => Number(line)));
    const link = (line) => h("button.link", { type: "button", onclick: () => goTo(Number(line)) }, `Line ${line}`);
    return message.split(PLACE).map((part, at) => (at % 2 ? link(part) : part));
  }

  number([]);
  return { element: h(".editor", gutter, text), explain };
}
