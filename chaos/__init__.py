"""Break searches on purpose, and check that nothing was lost: `python -m chaos --seed N`."""
