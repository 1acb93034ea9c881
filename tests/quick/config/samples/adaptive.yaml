name: café classifier
labels: [vision, baseline]
workspace: research
project: menus
entrypoint: [python3, train.py, --fast]
hyperparameters:
  global_batch_size: 64
  learning_rate: {type: log, base: 10, minval: -5, maxval: -1}
  weight_decay: 5e-4
  widths: [64, 32]
  scheduler:
  extras: {}
  network:
    depth: {type: int, minval: 1, maxval: 4}
    dropout: {type: double, minval: 0, maxval: 0.5}
    activation: {type: categorical, vals: [relu, gelu, null]}
  optimizer: {type: const, val: {type: adam}}
data:
  since: 2024-01-31
searcher:
  name: adaptive_asha
  metric: accuracy
  smaller_is_better: false
  max_trials: 16
  time_metric: epochs
  max_time: 1e2
  mode: null
checkpoint_storage:
  save_trial_best: 3
environment:
  environment_variables:
    cuda: [NCCL_DEBUG=INFO]
log_policies:
  - {name: OOM, pattern: ".*out of memory.*", action: cancel_retries}
retention_policy: {log_retention_days: -1}
resources:
