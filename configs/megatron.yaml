# For a module that holds Megatron-Core models. Your own config names the strategy.
trainer:
  use_distributed_sampler: false # the ranks that share one replica of the model must see the same batch
  callbacks+:
    - class_path: lightning_ckpt.SafeCheckpointCallback
