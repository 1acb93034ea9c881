"""Train, tune and track deep-learning models on your own hardware."""
