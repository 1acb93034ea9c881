name: docstrings-adaptive
entrypoint: python3 train.py
hyperparameters:
  learning_rate: {type: log, base: 10, minval: -5.5, maxval: -3}
  batch_size: {type: categorical, vals: [8, 16]}
  steps: 48
searcher:
  name: adaptive_asha
  metric: eval_accuracy
  smaller_is_better: false
  max_trials: 8
  max_concurrent_trials: 2
  mode: aggressive
  # The same as steps. Trials are compared at 12 steps, the script's first evaluation.
  time_metric: batches
  max_time: 48
