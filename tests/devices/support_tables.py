"""The dtypes that each operator supports on CUDA and MPS, from the tables that torch tests with."""

from collections import defaultdict
from functools import cache

# The table's name of an operator, where that differs.
TABLE_NAMES = {
    "__and_": "bitwise_and",
    "__ior_": "bitwise_or",
    "__or_": "bitwise_or",
    "_adaptive_avg_pool2d": "adaptive_avg_pool2d",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "_upsample_bicubic2d_aa": "_upsample_bilinear2d_aa",  # one kernel with two filters
    "_upsample_nearest_exact2d": "interpolate.nearest-exact",
    "convolution": "conv2d",
    "grid_sampler": "grid_sampler_2d",
    "index": "__getitem__",
    "matmul": "mm",  # the entry for matmul lists bfloat16 only if a GPU is present
    "max": "max.reduction_with_dim",
    "max_pool2d_with_indices": "max_pool2d",
    "min": "min.reduction_with_dim",
    "nll_loss2d": "nll_loss",
    "nll_loss2d_forward": "nll_loss",
    "pad": "pad.replicate",
    "replication_pad2d": "pad.replicate",
    "reflection_pad2d": "pad.reflect",
    "scatter_reduce": "scatter_reduce.amax",
    "upsample_bicubic2d": "interpolate.bicubic",
    "upsample_bilinear2d": "interpolate.bilinear",
    "upsample_nearest2d": "interpolate.nearest",
    # The tables list a gradient under its forward operator.
    "_softmax_backward_data": "softmax",
    "_log_softmax_backward_data": "log_softmax",
    "slice_backward": "__getitem__",
    "select_backward": "select",
    "_to_copy": "to",
    "copy": "to",
}


@cache
def load_table(device_type):
    from torch.testing._internal.common_methods_invocations import op_db

    table = defaultdict(set)
    for info in op_db:
        name = info.name.removeprefix("nn.functional.").replace("linalg.", "linalg_")
        for key in (name, f"{name}.{info.variant_test_name}"):
            table[key] |= set(info.supported_dtypes(device_type))
    return dict(table)


def find_unsupported(operators, device_type):
    """Describe each of `Accelerator.operators` that the table lacks, or lists without its dtype."""
    table, descriptions = load_table(device_type), []
    for (name, dtype), caller in operators.items():
        key = (
            name
            if name in TABLE_NAMES
            else name.removeprefix("_foreach_").removesuffix("_backward")
        )
        if dtype not in table.get(TABLE_NAMES.get(key, key), ()):
            descriptions.append(f"{name} on {dtype} at {caller}")
    return descriptions
