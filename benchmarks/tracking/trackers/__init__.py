"""One module for each tracker, with the calls that its users would make.

Each keeps everything in `work.STORE`, and has those of these functions that its measures need:

- `opened(name)` is a context manager around a run, and gives `log(values, step)`.
- `write(name, losses)` stores a run of one series. Without it, the points go through `log`.
- `fill(name, losses)` is a quicker `write`, whose result need only be the same to read.
- `read(name, *metrics)` returns all the steps and values of each series.
- `add_trials(trials)` stores a search, and `find()` names its good trials, best first.
"""
