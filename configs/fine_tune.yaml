# For examples/fine_tune.py. To train under FSDP2, add: --trainer.strategy ModelParallelStrategy
#   --trainer.strategy.data_parallel_size 2 --trainer.strategy.tensor_parallel_size 1 --trainer.devices 2
model:
  pretrained: pretrained
ckpt_path: last
trainer:
  max_epochs: 5
  devices: 1
  callbacks:
    - class_path: lightning_ckpt.SafeCheckpointCallback
      init_args:
        initial_weights: pretrained
        skip_frozen: true
        export_to: merged
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: run
        monitor: loss
        save_top_k: 2
        save_last: true
