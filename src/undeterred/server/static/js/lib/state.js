// What the user has chosen lives in the URL, so that any view can be reloaded or sent to someone.

const current = () => new URLSearchParams(location.search);

export const get = (name, otherwise = "") => current().get(name) ?? otherwise;

export const getAll = (name) => current().getAll(name);

/** A list repeats its name. Null, false and "" remove it, and true is "1". */
export function set(changes) {
  const parameters = current();
  for (const [name, values] of Object.entries(changes)) {
    parameters.delete(name);
    for (const value of [values].flat()) {
      if (value != null && value !== false && value !== "") parameters.append(name, value === true ? 1 : value);
    }
  }
  const address = new URL(location.href);
  address.search = parameters;
  history.replaceState(null, "", address);
}
