"""How trials differ: in their settings, their code and their data splits."""
