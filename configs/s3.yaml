# Needs s3fs, which takes credentials and the endpoint from where the AWS command line does.
# Name your bucket below. To resume, add --ckpt_path last.
# This adds a ModelCheckpoint. If you have your own, give that the URL, and stack default.yaml instead.
trainer:
  callbacks+:
    - class_path: lightning_ckpt.SafeCheckpointCallback
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: s3://YOUR_BUCKET/checkpoints
        save_last: true
