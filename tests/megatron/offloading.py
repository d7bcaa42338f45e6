"""Megatron's precision-aware, CPU-offloading optimizer, with the CPU playing the GPU too."""

from examples.megatron_gpt import GPT
from examples.megatron_on_cpu import pretend_to_offload


class Offloaded(GPT):
    patches_its_process = True

    def optimizer_options(self):
        pretend_to_offload()
        return {
            **super().optimizer_options(),
            "use_precision_aware_optimizer": True,
            "optimizer_cpu_offload": True,
            "optimizer_offload_fraction": 1.0,
            "overlap_cpu_optimizer_d2h_h2d": False,
            "pin_cpu_grads": False,
            "store_param_remainders": False,
        }
