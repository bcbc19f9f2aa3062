"""The ResNet block that the models share."""

import re
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.layers import ConvNorm, create_conv_norm

# Maps (in_channels, out_channels, kernel_size, stride, dilation) to a normalized convolution.
ConvFactory = Callable[[int, int, int, int, int], ConvNorm]


class ResidualBlock(nn.Module):
    """A basic block, or a bottleneck block with a quarter of `out_channels` inside."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        dilation: int = 1,
        bottleneck: bool = False,
        conv: ConvFactory = create_conv_norm,
    ) -> None:
        super().__init__()
        if bottleneck:
            hidden_channels = out_channels // 4
            shapes = [
                (in_channels, hidden_channels, 1, 1, 1),
                (hidden_channels, hidden_channels, 3, stride, dilation),
                (hidden_channels, out_channels, 1, 1, 1),
            ]
        else:
            shapes = [
                (in_channels, out_channels, 3, stride, dilation),
                (out_channels, out_channels, 3, 1, dilation),
            ]
        self.convs = nn.ModuleList(conv(*shape) for shape in shapes)
        keeps_shape = stride == 1 and in_channels == out_channels
        self.shortcut = (
            nn.Identity() if keeps_shape else conv(in_channels, out_channels, 1, stride, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        *hidden_convs, output_conv = self.convs
        y = x
        for conv in hidden_convs:
            y = functional.relu(conv(y), inplace=True)
        return output_conv(y).add_(self.shortcut(x)).relu_()


def map_block_key(key: str) -> str:
    """Map a torchvision key, such as `layer1.0.bn2.bias`, to the key in `ResidualBlock`."""
    key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.norm")
    return re.sub(
        r"\.(conv|bn)([123])\.",
        lambda match: f".convs.{int(match[2]) - 1}.{'conv' if match[1] == 'conv' else 'norm'}.",
        key,
    )
