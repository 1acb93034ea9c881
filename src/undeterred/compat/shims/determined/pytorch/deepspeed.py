from undeterred.errors import InvalidExperimentException

raise InvalidExperimentException(
    "DeepSpeedTrial is not supported. Use a PyTorchTrial, or drive DeepSpeed from a script that "
    "reports through the Core API."
)
