name: digits
entrypoint: python3 train.py
hyperparameters:
  batch_size: 32
  learning_rate: 3e-3
  width: 64
  epochs: 20
searcher:
  name: single
  metric: accuracy
  smaller_is_better: false
