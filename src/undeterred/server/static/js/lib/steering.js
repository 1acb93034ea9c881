// The buttons that pause, resume, end and clone an experiment, and the one that kills a trial.
import { Refusal, mayChange, post } from "./api.js";
import { cloneDialog } from "./clone.js";
import { dialog } from "./dialog.js";
import { h, toast } from "./dom.js";
import { isLive } from "./live.js";

const ENDINGS = {
  cancel: ["Cancel", "Its running trials save a checkpoint, and then it ends."],
  kill: ["Kill", "Its running trials end at once, and lose their training since the last checkpoint."],
};

export function killButton(trial, onChange) {
  const options = {
    title: `Kill trial ${trial.id}?`,
    body: h("p", "It ends at once, and loses its training since the last checkpoint. Any other trials go on."),
    action: "Kill trial",
    dismiss: "Keep it",
    danger: true,
    submit: () => post(`trials/${trial.id}/kill`).then(onChange),
  };
  const canBeKilled = mayChange && trial.managed && (isLive(trial) || trial.state === "PAUSED");
  return canBeKilled && h("button.danger", { onclick: () => dialog(options) }, "Kill");
}

/** `experiment` has `id`, `name`, `state` and `managed`. Build them anew when its state changes. */
export function steeringButtons(experiment, onChange) {
  const { id, name, state, managed } = experiment;

  async function ask(verb) {
    await post(`experiments/${id}/${verb}`);
    await onChange();
    // The button that had the focus has been replaced.
    if (document.activeElement === document.body) document.querySelector(".steering button")?.focus({ preventScroll: true });
  }

  function button(label, waiting, act) {
    async function onclick({ target }) {
      if (target.ariaDisabled) return;
      Object.assign(target, { ariaDisabled: "true", textContent: waiting });
      try {
        await act();
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
        toast(error.message);
      } finally {
        Object.assign(target, { ariaDisabled: null, textContent: label });
      }
    }
    return h("button", { onclick, class: label === "Resume" && "primary" }, label);
  }

  function ending(verb) {
    const [label, effect] = ENDINGS[verb];
    const options = {
      title: `${label} ${name}?`,
      body: h("p", state === "PAUSED" ? "It ends where it is. Its results and checkpoints stay." : effect),
      action: `${label} experiment`,
      dismiss: "Keep it",
      danger: true,
      submit: () => ask(verb),
    };
    return h("button.danger", { onclick: () => dialog(options) }, label);
  }

  const isShown = mayChange && managed;
  const buttons = [
    state === "RUNNING" && [button("Pause", "Pausing…", () => ask("pause")), ending("cancel"), ending("kill")],
    state === "PAUSED" && [button("Resume", "Resuming…", () => ask("resume")), ending("cancel")],
    button("Clone", "Clone", () => cloneDialog(experiment)),
  ];
  return h(".row.steering", { role: "group", "aria-label": "Steering", hidden: !isShown }, isShown && buttons);
}
