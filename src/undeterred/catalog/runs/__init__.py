"""Starting and steering runs in a store: scripts, supervised trials, forks and reproductions."""
