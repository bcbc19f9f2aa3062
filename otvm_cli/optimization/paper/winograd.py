"""Wide 3x3 convolutions with a quarter of the multiplications (Lavin and Gray, 2016).

For float32 on a CPU, where oneDNN has no such kernel. Each 6x6 tile of input gives 4x4 of output.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_CHANNELS = 256  # with fewer, the transforms cost more than they save
MIN_TILE_COUNT = 256  # with fewer, the weight transform costs more than it saves
CHUNK_TILE_COUNT = 1024
_POINTS = (
    0,
    5 / 8,
    -5 / 8,
    3 / 2,
    -3 / 2,
)  # and infinity; their rounding error is below that of 0, ±1, ±2


def _create_vandermonde_matrix(count: int) -> Tensor:
    """Return the (6, count) matrix that evaluates a polynomial at each point."""
    rows = [[point**power for power in range(count)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (count - 1) + [1]], dtype=torch.float64, device="cpu")


_WEIGHT_TRANSFORM, _INPUT_TRANSFORM, _OUTPUT_TRANSFORM = (
    torch.kron(matrix.contiguous(), matrix.contiguous()).float()
    for matrix in (
        _create_vandermonde_matrix(3),
        _create_vandermonde_matrix(6).inverse().T,
        _create_vandermonde_matrix(4).T,
    )
)


def create_winograd_replacement(conv: nn.Module) -> nn.Module | None:
    """Return the equivalent of a wide 3x3 convolution that keeps the size, or else None."""
    if not isinstance(conv, nn.Conv2d):
        return None
    is_supported = (
        conv.kernel_size == (3, 3) and conv.stride == (1, 1) and conv.padding == conv.dilation
    )
    is_wide = conv.in_channels >= MIN_CHANNELS and conv.out_channels >= MIN_CHANNELS // 2
    return WinogradConv(conv) if is_supported and is_wide and conv.groups == 1 else None


class WinogradConv(nn.Module):
    """Wraps a convolution, which it calls directly for small or batched inputs."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        count, _, height, width = x.shape
        if count > 1 or height * width < 16 * MIN_TILE_COUNT:
            return self.conv(x)
        dilation, out_channels = self.conv.dilation[0], self.conv.out_channels
        rows, columns = -(-height // (4 * dilation)), -(-width // (4 * dilation))
        # Stored after the transform, the weights would take four times the memory.
        weights = _WEIGHT_TRANSFORM @ self.conv.weight.permute(2, 3, 0, 1).reshape(9, -1)
        weights = weights.view(36 * out_channels, -1, 1, 1)
        y = x.new_empty(rows, 4, dilation, columns, 4, dilation, out_channels)
        step = max(1, CHUNK_TILE_COUNT // (columns * dilation * dilation))
        for row in range(0, rows, step):
            target = y[row : row + step].permute(0, 2, 3, 5, 1, 4, 6)
            tiles = _extract_tiles(x[0], row, len(target), columns, dilation)
            target.copy_(self._convolve_tiles(tiles, weights).view(target.shape))
        image = y.view(1, 4 * dilation * rows, 4 * dilation * columns, out_channels)[
            :, :height, :width
        ]
        return image.contiguous().permute(0, 3, 1, 2)

    def _convolve_tiles(self, tiles: Tensor, weights: Tensor) -> Tensor:
        """Map (tiles, 36, in_channels) to (tiles, 16, out_channels)."""
        count = len(tiles)
        spectra = torch.bmm(_INPUT_TRANSFORM.expand(count, -1, -1), tiles)
        image = spectra.view(1, 1, count, -1).permute(0, 3, 1, 2)
        # The dilation selects oneDNN: see `route_pointwise_convs`.
        products = functional.conv2d(image, weights, dilation=2, groups=36)
        products = products.permute(0, 2, 3, 1).reshape(count, 36, -1)
        result = torch.bmm(_OUTPUT_TRANSFORM.expand(count, -1, -1), products)
        return result if self.conv.bias is None else result.add_(self.conv.bias)


def _extract_tiles(image: Tensor, row: int, rows: int, columns: int, dilation: int) -> Tensor:
    """Return (tiles, 36, C) for `rows` rows of tiles. `dilation`² tiles are interleaved."""
    _, height, width = image.shape
    top, bottom = (4 * row - 1) * dilation, (4 * (row + rows) + 1) * dilation
    padding = (
        0,
        0,
        dilation,
        (4 * columns + 1) * dilation - width,
        max(0, -top),
        max(0, bottom - height),
    )
    band = functional.pad(image.permute(1, 2, 0)[max(0, top) : bottom], padding)
    interleaved = band.unflatten(1, (-1, dilation)).unflatten(0, (-1, dilation))  # (y, d, x, d, C)
    return interleaved.unfold(0, 6, 4).unfold(2, 6, 4).movedim(4, -1).reshape(-1, 36, len(image))
