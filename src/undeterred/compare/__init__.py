"""How trials differ: in their settings, code, data splits, curves and weights."""
