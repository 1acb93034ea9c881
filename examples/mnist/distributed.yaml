# The same trial on two slots: two GPUs, or two CPU cores. Each takes half of every batch.
name: mnist on two slots
entrypoint: model_def:MnistTrial
resources:
  slots_per_trial: 2
hyperparameters:
  global_batch_size: 64
  learning_rate: 2e-3
  filters: 16
  dropout: 0.25
searcher:
  name: single
  metric: accuracy
  smaller_is_better: false
  max_length:
    epochs: 3
min_validation_period:
  epochs: 1
