name: spirals
entrypoint: model_def:SpiralTrial
environment:
  environment_variables:
    - KERAS_BACKEND=torch
hyperparameters:
  global_batch_size: 64
  learning_rate: 0.02
  width: 32
  dropout: 0.05
searcher:
  name: single
  metric: val_accuracy
  smaller_is_better: false
  max_length:
    epochs: 6
min_validation_period:
  epochs: 1
