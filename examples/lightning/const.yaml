name: lightning-digits
# The launcher starts one process for each slot, so try --config resources.slots_per_trial=2.
entrypoint: python3 -m undeterred.launch.torch_distributed python3 train.py
hyperparameters:
  learning_rate: 3e-3
  width: 64
  dropout: 0.1
searcher:
  name: single
  metric: accuracy
  smaller_is_better: false
