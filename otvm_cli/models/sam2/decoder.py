"""The mask decoder, and the encoding of its prompts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from otvm_cli.models.layers import LinearActivation
from otvm_cli.models.sam2.layers import Mlp, Projections, apply_nchw, compute_attention
from otvm_cli.models.sam2.memory import MaskDownsampler

EXCLUDE, INCLUDE, BOX_START, BOX_END = range(4)


class Candidates(NamedTuple):
    """Mask 0 is for an unambiguous prompt. Masks 1 to 3 are alternatives for an ambiguous one."""

    logits: Tensor  # (N, 4, h, w) at stride 4
    quality: Tensor  # (N, 4): the predicted IoU of each mask
    tokens: Tensor  # (N, 4, 256)
    presence: Tensor  # (N,) logit
    embedding: Tensor  # (N, h, w, 32), of which the masks are linear functions


class PromptEncoder(nn.Module):
    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.empty(2, 128))
        self.point_embed = nn.Parameter(torch.empty(4, 256))
        self.not_a_point_embed = nn.Parameter(torch.empty(1, 256))
        self.no_mask_embed = nn.Parameter(torch.empty(1, 256))
        self.mask_embed = nn.Sequential(
            MaskDownsampler(1, 4, 2), MaskDownsampler(4, 16, 2), LinearActivation(16, 256)
        )

    def encode_positions(self, xy: Tensor) -> Tensor:
        """Encode (..., 2) positions in 0..1."""
        angles = (2 * xy.to(self.frequencies.device) - 1) @ self.frequencies * (2 * math.pi)
        return torch.cat([angles.sin(), angles.cos()], -1).to(self.point_embed.dtype)

    def encode_points(self, xy: Tensor, point_labels: list[int]) -> Tensor:
        return torch.cat(
            [self.encode_positions(xy) + self.point_embed[point_labels], self.not_a_point_embed]
        )


class _Attention(Projections):
    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.o_proj(
            compute_attention(self.q_proj(query), self.k_proj(key), self.v_proj(value), 8)
        )


class _TwoWayBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn = _Attention()
        self.cross_attn_token_to_image = _Attention(128)
        self.cross_attn_image_to_token = _Attention(128)
        self.mlp = Mlp(256, 2048, 256)
        self.layer_norm1, self.layer_norm2 = nn.LayerNorm(256), nn.LayerNorm(256)
        self.layer_norm3, self.layer_norm4 = nn.LayerNorm(256), nn.LayerNorm(256)

    def forward(
        self, tokens: Tensor, image: Tensor, prompts: Tensor, position_encoding: Tensor
    ) -> tuple[Tensor, Tensor]:
        if tokens is prompts:  # the first block
            tokens = self.self_attn(tokens, tokens, tokens)
        else:
            tokens = tokens + self.self_attn(tokens + prompts, tokens + prompts, tokens)
        tokens, image_keys = self.layer_norm1(tokens), image + position_encoding
        tokens = tokens + self.cross_attn_token_to_image(tokens + prompts, image_keys, image)
        tokens = self.layer_norm2(tokens)
        tokens = self.layer_norm3(tokens + self.mlp(tokens))
        image = image + self.cross_attn_image_to_token(image_keys, tokens + prompts, tokens)
        return tokens, self.layer_norm4(image)


class MaskDecoder(nn.Module):
    quantizable = False  # int8 would move the mask's boundary

    def __init__(self) -> None:
        super().__init__()
        self.output_tokens = nn.Parameter(torch.empty(6, 256))  # presence, quality, four masks
        self.layers = nn.ModuleList(_TwoWayBlock() for _ in range(2))
        self.final_attn_token_to_image = _Attention(128)
        self.layer_norm_final_attn = nn.LayerNorm(256)
        self.upscale_conv1 = nn.ConvTranspose2d(256, 64, 2, 2)
        self.upscale_layer_norm = nn.LayerNorm(64, 1e-6)
        self.upscale_conv2 = nn.ConvTranspose2d(64, 32, 2, 2)
        self.output_hypernetworks_mlps = nn.ModuleList(Mlp(256, 256, 32, 3) for _ in range(4))
        self.iou_prediction_head = Mlp(256, 256, 4, 3)
        self.pred_obj_score_head = Mlp(256, 256, 1, 3)

    def forward(
        self,
        fine: Tensor,
        middle: Tensor,
        coarse: Tensor,
        points: Tensor,
        position_encoding: Tensor,
    ) -> Candidates:
        prompts = torch.cat([self.output_tokens, points]).expand(len(coarse), -1, -1)
        tokens, image = prompts, coarse.flatten(1, 2)
        for layer in self.layers:
            tokens, image = layer(tokens, image, prompts, position_encoding)
        tokens = tokens + self.final_attn_token_to_image(
            tokens + prompts, image + position_encoding, image
        )
        tokens = self.layer_norm_final_attn(tokens)

        x = apply_nchw(self.upscale_conv1, image.view(coarse.shape)) + middle
        x = apply_nchw(self.upscale_conv2, functional.gelu(self.upscale_layer_norm(x))) + fine
        embedding = functional.gelu(x)
        heads = enumerate(self.output_hypernetworks_mlps, 2)
        weights = torch.stack([head(tokens[:, index]) for index, head in heads], 1)
        return Candidates(
            torch.einsum("nkc,nhwc->nkhw", weights.float(), embedding.float()),
            self.iou_prediction_head(tokens[:, 1]).float().sigmoid(),
            tokens[:, 2:6],
            self.pred_obj_score_head(tokens[:, 0])[:, 0].float(),
            embedding,
        )
