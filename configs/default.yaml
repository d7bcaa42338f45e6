# Stack this on any LightningCLI program: python train.py fit --config default.yaml
trainer:
  plugins+:
    - class_path: lightning_ckpt.SafeCheckpointIO
      init_args:
        mode: auto # auto, thread, spawn or sync
        layout: auto # auto, file or shards
