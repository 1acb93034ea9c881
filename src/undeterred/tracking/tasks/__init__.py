"""ClearML's tasks in terms of runs, which `undeterred.clearml` and Lightning's logger share."""
