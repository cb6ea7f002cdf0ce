"""The kinds of `init_fn` that users write."""

from functools import partial

import numpy as np
import torch
from torch import nn


def trained_vectors(shape):
    return torch.arange(shape[0] * shape[1]).view(shape).cos()


def copying(weight):
    with torch.no_grad():
        return weight.copy_(trained_vectors(weight.shape))


def assigning(weight):
    weight.data = trained_vectors(weight.shape).to(weight.dtype)


def with_padding_row(weight):
    weight.data.normal_(std=weight.shape[1] ** -0.5)
    weight.data[0].zero_()


def with_own_seed(weight):
    torch.manual_seed(3)
    nn.init.uniform_(weight)


def with_own_generator(weight):
    nn.init.normal_(weight, generator=torch.Generator().manual_seed(3))


def from_numpy(weight):
    weight.data.copy_(torch.from_numpy(np.random.uniform(-1, 1, weight.shape)))


def with_unit_rows(weight):
    weight.data.div_(weight.data.float().norm(dim=1, keepdim=True))


# They give the same numbers every time.
EXACT = [copying, assigning, with_own_seed, with_own_generator]
# None leaves torchrec's default.
RANDOM = [
    None,
    nn.init.kaiming_normal_,
    nn.init.xavier_uniform_,
    partial(nn.init.trunc_normal_, std=0.1),
    with_padding_row,
    from_numpy,
    with_unit_rows,
]


def give_init_fns(model, init_fns):
    """Sets them in the order of the model's tables, which must be on the meta device."""
    configs = [
        config
        for module in model.modules()
        for name in ("embedding_bag_configs", "embedding_configs")
        for config in getattr(module, name, list)()
    ]
    for config, init_fn in zip(configs, init_fns, strict=True):
        config.init_fn = init_fn or config.init_fn
    return configs
