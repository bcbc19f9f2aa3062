"""The ResNet-50 of the query, memory and alpha encoders."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.paper.size import ModelSize
from otvm_cli.models.resnet import ConvFactory, ResidualBlock

# For each stage: the stride, the first block's dilation, and the other blocks' dilation.
STRIDE_16_STAGES = ((1, 1, 1), (2, 1, 1), (2, 1, 1))
DILATED_STRIDE_8_STAGES = ((1, 1, 1), (2, 1, 1), (1, 1, 2), (1, 2, 4))


class ResNetEncoder(nn.Module):
    """A stem and stages of bottlenecks, named `layer1` and so on."""

    def __init__(
        self,
        stem: nn.Module,
        size: ModelSize,
        stages: Sequence[tuple[int, int, int]],
        create_conv: ConvFactory,
    ) -> None:
        super().__init__()
        self.stem = stem
        in_channels = size.width
        for index, (stride, first_dilation, dilation) in enumerate(stages):
            out_channels = 4 * size.width << index
            stage = nn.Sequential(
                ResidualBlock(in_channels, out_channels, stride, first_dilation, True, create_conv)
            )
            for _ in range(size.block_counts[index] - 1):
                stage.append(
                    ResidualBlock(out_channels, out_channels, 1, dilation, True, create_conv)
                )
            self.add_module(f"layer{index + 1}", stage)
            in_channels = out_channels

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the stem's output before pooling, then each stage's output."""
        stem, *stages = self.children()
        outputs = [functional.relu(stem(x), inplace=True)]
        x = functional.max_pool2d(outputs[0], 3, 2, 1)
        for stage in stages:
            x = stage(x)
            outputs.append(x)
        return outputs
