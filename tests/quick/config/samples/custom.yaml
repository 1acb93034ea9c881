entrypoint: python train.py
hyperparameters:
  rate: {type: double, minval: 0, maxval: 1}
searcher:
  name: custom
  metric: loss
  class: tuning.climb:HillClimb
  args: {trials: 20, steps: [0.1, 0.01]}
resources:
  slots_per_trial: 0.25
