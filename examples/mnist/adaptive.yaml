name: mnist-adaptive
entrypoint: model_def:MnistTrial
hyperparameters:
  global_batch_size: 64
  learning_rate: {type: log, base: 10, minval: -4, maxval: -1}
  filters: {type: int, minval: 4, maxval: 24}
  dropout: {type: double, minval: 0, maxval: 0.6}
searcher:
  name: adaptive_asha
  metric: accuracy
  smaller_is_better: false
  max_trials: 16
  max_concurrent_trials: 4
  # Five passes over the 4,000 training digits. Trials are compared at 20 and at 80 batches.
  time_metric: batches
  max_time: 320
