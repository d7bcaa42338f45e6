"""The directories of `torch.distributed.checkpoint`, as `dcp.save`, Lightning and Megatron write them."""
