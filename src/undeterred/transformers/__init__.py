"""Run Hugging Face's `Trainer` as a trial."""

from undeterred.system.extras import require

require("transformers", "undeterred.transformers")

from undeterred.transformers._callback import DetCallback  # noqa: E402

__all__ = ["DetCallback"]
