"""The CPU's fused attention kernel, which also gives each row's log-sum-exp and takes it back in backward."""

import torch

fused_cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
fused_cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
