name: lightning-digits-adaptive
entrypoint: python3 train.py
hyperparameters:
  learning_rate: {type: log, base: 10, minval: -4, maxval: -1}
  width: {type: int, minval: 16, maxval: 128}
  dropout: {type: double, minval: 0, maxval: 0.5}
searcher:
  name: adaptive_asha
  metric: accuracy
  smaller_is_better: false
  max_trials: 8
  max_concurrent_trials: 2
  mode: aggressive
  # The script's max_epochs. Trials are compared after 2 epochs.
  time_metric: epochs
  max_time: 8
