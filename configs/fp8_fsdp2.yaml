# For a module whose configure_model applies torchao FP8 and fully_shard over self.device_mesh["data_parallel"].
trainer:
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
    init_args:
      data_parallel_size: 2 # times tensor_parallel_size, this must be the number of ranks
      tensor_parallel_size: 1
  callbacks+:
    - class_path: lightning_ckpt.SafeCheckpointCallback
