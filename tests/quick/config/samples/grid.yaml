entrypoint: python3 train.py
hyperparameters:
  encoder: &block
    width: {type: int, minval: 8, maxval: 32, count: 3}
    bias: true
  decoder:
    <<: *block
    bias: false
searcher: {name: grid, metric: loss, max_length: 20}
checkpoint_storage: {type: s3, bucket: models, access_key: AKIA1, secret_key: hunter2}
