import os

import torch
import torch._functorch.config

torch._functorch.config.enable_autograd_cache = False  # it cannot see that an op's derivative changed
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when stegfast and Triton are imported
