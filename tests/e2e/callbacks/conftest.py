from quick.callbacks.conftest import fit_no_op, script_folder  # noqa: F401
