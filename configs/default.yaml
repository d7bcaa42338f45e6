# Add this to the configs of any LightningCLI program: python train.py fit --config mine.yaml --config default.yaml
# The files here can also be combined in any order, except that fine_tune.yaml must come first, since it replaces the
# list of callbacks.
trainer:
  callbacks+:
    - class_path: lightning_ckpt.SafeCheckpointCallback
