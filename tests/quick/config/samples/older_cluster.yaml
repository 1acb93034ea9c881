description: an older config, written for a cluster
entrypoint: model_def:DigitTrial
records_per_epoch: 60000
batches_per_step: 50
perform_initial_validation: yes
hyperparameters:
  global_batch_size: 32
searcher:
  name: async_halving
  metric: validation_loss
  max_length: {records: 120000}
  max_trials: 9
  num_rungs: 3
  divisor: 3
  stop_once: false
min_validation_period: {epochs: 1}
checkpoint_storage:
  type: shared_fs
  host_path: /mnt/share
  storage_path: checkpoints
  tensorboard_path: /mnt/boards
bind_mounts:
  - {host_path: /mnt/data, container_path: /data, read_only: true}
environment:
  image: {cpu: trainer:cpu, gpu: trainer:gpu}
  registry_auth: {username: ada, password: hunter2}
  pod_spec: {spec: {nodeSelector: {disk: ssd}}}
  environment_variables: [OMP_NUM_THREADS=2]
resources: {slots_per_trial: 8, shm_size: 4 gb, resource_pool: big}
optimizations: {aggregation_frequency: 2, gradient_compression: true}
slurm: {sbatch_args: [--exclusive]}
log_policies:
  - {pattern: ECC error, action: {type: exclude_node}}
data_layer: {type: shared_fs}
