# For a host that is short of memory. A save that needs more than this streams to the disk, and blocks.
trainer:
  callbacks+:
    - class_path: lightning_ckpt.SafeCheckpointCallback
      init_args:
        io:
          class_path: lightning_ckpt.SafeCheckpointIO
          init_args:
            max_host_memory: 1 GiB # for all the ranks of a host together. With 0, every save streams
            timeout: 1h
