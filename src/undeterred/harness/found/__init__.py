"""Find, save and restore the state that a trial keeps in its own objects: see `state`."""
