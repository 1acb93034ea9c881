from quick.link.conftest import site  # noqa: F401
