"""What a process holds of its attempt, which the Core API and the training loops both use."""
