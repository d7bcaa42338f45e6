# Stack this on any LightningCLI program: python train.py fit --config mine.yaml --config default.yaml
# The files here stack on one another too, in any order.
trainer:
  callbacks+:
    - class_path: lightning_ckpt.SafeCheckpointCallback
