from undeterred.harness import noop

METRIC = "validation_error"
RESUME_TOLERANCE = 0


class Controller(noop.NoOpController):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.settings = noop.Settings(metrics_base=1 - self.context.get_hparam("rate"))


class Trial(noop.NoOpTrial):
    trial_controller_class = Controller
