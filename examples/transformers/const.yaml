name: docstrings
entrypoint: python3 train.py
hyperparameters:
  learning_rate: 1e-4
  batch_size: 16
  steps: 48
searcher:
  name: single
  metric: eval_accuracy
  smaller_is_better: false
