name: spirals-adaptive
entrypoint: model_def:SpiralTrial
environment:
  environment_variables:
    - KERAS_BACKEND=torch
hyperparameters:
  global_batch_size: 64
  learning_rate: {type: log, base: 10, minval: -4, maxval: -1}
  width: {type: int, minval: 8, maxval: 64}
  dropout: {type: double, minval: 0, maxval: 0.5}
searcher:
  name: adaptive_asha
  metric: val_accuracy
  smaller_is_better: false
  max_trials: 12
  max_concurrent_trials: 4
  time_metric: batches
  max_time: 160
