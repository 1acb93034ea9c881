"""What users create, change and delete: experiments, checkpoints, models and projects."""
