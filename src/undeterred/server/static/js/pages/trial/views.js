// A trial's tabs. Each one's module is loaded when it is first opened.

export function trialViews(trial) {
  const view = (name, options = {}) => async (panel, signal) => (await import(`./${name}.js`)).default(panel, signal, trial, options);
  return {
    Curves: view("curves"),
    Parameters: view("parameters"),
    Media: view("media"),
    Logs: view("logs"),
    System: view("curves", { groups: ["system"] }),
    Files: view("files"),
    Splits: view("splits"),
    Environment: view("environment"),
    Timeline: view("timeline"),
  };
}
