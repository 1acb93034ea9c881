// Build elements. Text only ever becomes text nodes, so nothing that a user wrote runs as HTML.

/** `h("a.button", {href, onclick}, "text", child)`. Null and false are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (attributes?.constructor !== Object) [attributes, children] = [{}, [attributes, ...children]];
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("aria-") && value != null) element.setAttribute(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export function setTitle(text) {
  document.title = `${text} · Undeterred`;
}

export const empty = (heading, text, ...more) => h(".empty", h("h2", heading), text && h("p", text), more);

export const card = (heading, ...children) => h("section.card.stack", heading && h("h2", heading), children);

export function badge(state) {
  const word = state.toLowerCase();
  return h("span.badge", { class: word }, word[0].toUpperCase() + word.slice(1));
}

/** Names and values side by side, from pairs. Those with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => (value ?? "") !== "");
  return h("dl.facts", given.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

/** `options` are values, or pairs of a value and its label. */
export function select(label, options, chosen, onChange) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const items = pairs.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  const onchange = (event) => onChange(pairs[event.target.selectedIndex][0]);
  return h("label.inline", label, h("select", { onchange }, items));
}

/** Returns a function that calls `act` once typing has paused. Its `cancel` drops such a call. */
export function afterTyping(act) {
  let timer = null;
  const cancel = () => clearTimeout(timer);
  const restart = () => {
    cancel();
    timer = setTimeout(act, 200);
  };
  return Object.assign(restart, { cancel });
}

/** Returns a function that removes it. */
export function toast(text, { seconds = 6 } = {}) {
  const notice = h("p.notice.error", text);
  document.querySelector("#toasts").append(notice);
  if (seconds) setTimeout(() => notice.remove(), seconds * 1000);
  return () => notice.remove();
}
