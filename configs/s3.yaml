# Needs s3fs, which finds the credentials and the endpoint in the same places as the AWS command line.
# Name your bucket below. To resume, add --ckpt_path last.
# This adds a ModelCheckpoint. If you already have one, set its dirpath to the URL, and use default.yaml instead.
trainer:
  callbacks+:
    - class_path: lightning_ckpt.SafeCheckpointCallback
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: s3://YOUR_BUCKET/checkpoints
        save_last: true
