"""The alpha network: coarse alpha, with one value for each block."""

from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.layers import (
    Float32Conv,
    Normalize,
    concat_inputs,
    create_conv_norm,
    create_zero_conv,
    resize,
)
from otvm_cli.models.resnet import ResidualBlock

FEATURE_CHANNELS = 32
GUIDANCE_CHANNELS = 20
MEMORY_CHANNELS = 24


class AlphaNetwork(nn.Module):
    """The first three stages of ResNet-18 and a narrow decoder, on 2x2 pixels for each block."""

    def __init__(self) -> None:
        super().__init__()
        self.normalize = Normalize()
        self.stem = create_conv_norm(3, 64, 7, 2)
        self.read_guides = nn.Conv2d(GUIDANCE_CHANNELS, 64, 3, padding=1)
        self.read_memory = create_zero_conv(MEMORY_CHANNELS, 64)
        self.layer1 = nn.Sequential(ResidualBlock(64, 64), ResidualBlock(64, 64))
        self.layer2 = nn.Sequential(ResidualBlock(64, 128, 2), ResidualBlock(128, 128))
        self.layer3 = nn.Sequential(ResidualBlock(128, 256, 2), ResidualBlock(256, 256))
        self.squeeze = create_conv_norm(256, 128, 1)
        self.up2 = create_conv_norm(128, 64)
        self.up1 = create_conv_norm(64, FEATURE_CHANNELS)
        self.skip = create_conv_norm(64, FEATURE_CHANNELS, 1)
        self.skip_guides = nn.Conv2d(GUIDANCE_CHANNELS, FEATURE_CHANNELS, 1)
        self.skip_memory = create_zero_conv(MEMORY_CHANNELS, FEATURE_CHANNELS)
        self.up0 = create_conv_norm(FEATURE_CHANNELS, FEATURE_CHANNELS)
        self.head = Float32Conv(FEATURE_CHANNELS, 1, 1)

    def forward(
        self, image: Tensor, inputs: list[Tensor], memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return features (N, C, h, w) and the logit of alpha, for an (N, 3, 2h, 2w) `image`."""
        guidance = concat_inputs(inputs, self.read_guides)
        stem = self.stem(concat_inputs([self.normalize(image)], self.stem.conv))
        stem += self.read_guides(guidance)
        shortcut = self.skip_guides(guidance)
        if memory is not None:
            memory = concat_inputs([memory], self.read_memory)
            stem += self.read_memory(memory)
            shortcut += self.skip_memory(memory)
        stem = stem.relu_()
        stage1 = self.layer1(functional.max_pool2d(stem, 3, 2, 1))
        stage2 = self.layer2(stage1)
        x = self.squeeze(self.layer3(stage2)).relu_()
        for layer, skip in (
            (self.up2, stage2),
            (self.up1, stage1),
            (self.up0, self.skip(stem).add_(shortcut).relu_()),
        ):
            x = layer(resize(x, skip.shape[-2:]).add_(skip)).relu_()
        return x, self.head(x)
