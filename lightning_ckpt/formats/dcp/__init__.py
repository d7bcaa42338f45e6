"""The directories of `torch.distributed.checkpoint`, which Lightning and Megatron write by themselves."""
