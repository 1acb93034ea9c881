from quick.core.conftest import context, on_ranks, script  # noqa: F401
