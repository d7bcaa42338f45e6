# For a host that is short of memory. A save whose snapshot would exceed max_host_memory streams to the disk instead,
# and training waits for it.
trainer:
  callbacks+:
    - class_path: lightning_ckpt.SafeCheckpointCallback
      init_args:
        io:
          class_path: lightning_ckpt.SafeCheckpointIO
          init_args:
            max_host_memory: 1 GiB # for all the ranks of a host together. With 0, every save streams
            timeout: 1h
