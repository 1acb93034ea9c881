from quick.pytorch.conftest import device, script_folder  # noqa: F401
