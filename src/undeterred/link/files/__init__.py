"""Reach a store from a node that shares its folder, but must not open its catalog."""
