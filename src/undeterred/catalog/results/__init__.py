"""What trials recorded: series, reports, logs, media and artifacts."""
