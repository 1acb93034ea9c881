from quick.harness.conftest import fit  # noqa: F401
