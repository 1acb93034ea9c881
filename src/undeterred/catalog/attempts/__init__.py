"""What the catalog keeps of running things: attempts, scripts and supervisors."""
