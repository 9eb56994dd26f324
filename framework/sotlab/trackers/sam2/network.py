"""transformers' SAM 2, split into modules with fixed shapes. Imported only for a GPU or an ONNX export."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.sam2.modeling_sam2 import window_partition, window_unpartition

from sotlab.inference.weights import IMAGENET_MEAN, IMAGENET_STD, load_pretrained, silence_transformers

FEATURE_STRIDES = (4, 8, 16)
POINTER_WAVELENGTH = 10_000
# These accept values that are narrower than the keys, and a bias that is broadcast over the queries.
MEMORY_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

type Tensors = tuple[Tensor, ...]


def load_modules(directory: Path, input_size: int) -> dict[str, nn.Module]:
    """Load the model in `directory` for images of `input_size`, and return its modules by stage name."""
    with silence_transformers() as transformers:
        config = transformers.Sam2VideoConfig.from_pretrained(directory)
        config.image_size = config.prompt_encoder_config.image_size = input_size
        feature_sizes = [[input_size // stride] * 2 for stride in FEATURE_STRIDES]
        config.vision_config.backbone_feature_sizes = feature_sizes
        config.memory_attention_rope_feat_sizes = list(feature_sizes[-1])
        options = {"config": config, "attn_implementation": "eager"}
        network = load_pretrained(transformers.Sam2VideoModel, directory, "use a SAM 2 model", **options)
    network.eval().requires_grad_(False)
    return {
        "image_encoder": ImageEncoder(network),
        "memory_attention": MemoryAttention(network),
        "point_decoder": PointPromptDecoder(network),
        "mask_decoder": MaskPromptDecoder(network),
        "memory_encoder": MemoryEncoder(network),
    }


def _flatten_to_tokens(maps: Tensor) -> Tensor:
    return maps.flatten(2).transpose(1, 2)


def _unflatten_to_maps(tokens: Tensor, side: int) -> Tensor:
    return tokens.transpose(1, 2).unflatten(2, (side, side))


def _max_pool(maps: Tensor) -> Tensor:
    return maps.unflatten(1, (-1, 2)).amax(2).unflatten(2, (-1, 2)).amax(3)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return dot-product attention for scaled `queries`, with or without an axis of heads."""
    if torch.compiler.is_exporting():  # the export of the fused operator would add checks for NaN
        scores = queries @ keys.transpose(-1, -2)
        return (scores if bias is None else scores + bias).softmax(dim=-1) @ values
    if queries.ndim == 3:  # the fused kernels, which never store the scores, need four axes
        head_bias = None if bias is None else bias[:, None]
        return _attend(queries[:, None], keys[:, None], values[:, None], head_bias)[:, 0]
    with nullcontext() if bias is None else sdpa_kernel(MEMORY_KERNELS):
        return functional.scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)


def _build_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0])
    linear.load_state_dict({"weight": weight, "bias": bias})
    return linear


def _fuse_layers(first: Any, *others: Any) -> nn.Linear:
    """Return one linear layer equal to the linear layers or 1x1 convolutions `first` and then `others`."""
    weight, bias = first.weight.flatten(1), first.bias
    for other in others:
        weight, bias = other.weight.flatten(1) @ weight, other.weight.flatten(1) @ bias + other.bias
    return _build_linear(weight, bias)


def _deinterleave_outputs(layer: Any, scale: float = 1.0) -> nn.Linear:
    """Return `layer` times `scale` with even outputs first, so that the rotary embedding needs no shuffle."""
    order = torch.arange(layer.out_features).view(-1, 2).T.flatten()
    return _build_linear(scale * layer.weight[order], scale * layer.bias[order])


class HieraBlock(nn.Module):
    """A backbone block on maps (B, H, W, C), with fewer copies than transformers'. A stage's first pools."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        attention = block.attn
        self.first_norm, self.second_norm, self.mlp = block.layer_norm1, block.layer_norm2, block.mlp
        self.shortcut = block.proj if block.query_stride else None
        self.window, self.heads = block.window_size, attention.num_attention_heads
        self.output, qkv = attention.proj, attention.qkv
        parts = zip(qkv.weight.chunk(3), qkv.bias.chunk(3), (attention.scale, 1, 1), strict=True)
        layers = (_build_linear(scale * weight, scale * bias) for weight, bias, scale in parts)
        self.query, self.key, self.value = layers

    def forward(self, maps: Tensor) -> Tensor:
        normed = self.first_norm(maps)
        if self.shortcut is not None:
            maps = _max_pool(self.shortcut(normed))
        # A window that covers the whole map would only add padding to it.
        if 0 < self.window < normed.shape[1]:
            windows, (padded_side, _) = window_partition(normed, self.window)
            attended = self._attend_windows(windows)
            side = attended.shape[1]
            padded_shape = [padded_side // self.window * side] * 2
            maps = maps + window_unpartition(attended, side, padded_shape, maps.shape[1:3])
        else:
            maps = maps + self._attend_windows(normed)
        return maps + self.mlp(self.second_norm(maps))

    def _attend_windows(self, windows: Tensor) -> Tensor:
        queries = self.query(windows) if self.shortcut is None else _max_pool(self.query(windows))
        qkv = queries, self.key(windows), self.value(windows)
        by_head = [part.flatten(1, 2).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in qkv]
        return self.output(_attend(*by_head).transpose(1, 2).reshape(queries.shape))


class ImageEncoder(nn.Module):
    """Maps uint8 BGR images (B, S, S, 3) to features at strides 4 and 8, and tokens (B, N, 256) at 16."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        backbone, decoder = network.vision_encoder.backbone, network.mask_decoder
        coarsest, coarse, middle, fine = network.vision_encoder.neck.convs
        self.embed, self.stage_ends = backbone.patch_embed, backbone.stage_ends
        self.blocks = nn.ModuleList(map(HieraBlock, backbone.blocks))
        self.positions = nn.Buffer(backbone._get_pos_embed(network.backbone_feature_sizes[0]).contiguous())
        self.mean = nn.Buffer(255 * torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.scale = nn.Buffer(1 / (255 * torch.tensor(IMAGENET_STD))[:, None, None])
        chains = [(fine, decoder.conv_s0), (middle, decoder.conv_s1), (coarse,), (coarsest,)]
        self.necks = nn.ModuleList(_fuse_layers(*chain) for chain in chains)
        # These layers propagate quantisation error undamped; quantising them would more than double it.
        shortcuts = [f"blocks.{end + 1}.shortcut" for end in self.stage_ends[:-1]]
        necks = [f"necks.{index}" for index in range(len(self.necks))]
        self.kept_in_float = ["blocks.0.mlp", "blocks.1.mlp", *shortcuts, *necks]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rgb = images.permute(0, 3, 1, 2).flip(1).float()
        maps = self.embed((rgb - self.mean) * self.scale) + self.positions
        levels = []
        for index, block in enumerate(self.blocks):
            maps = block(maps)
            if index in self.stage_ends:
                levels.append(maps)
        pyramid = zip(self.necks, levels, strict=True)
        fine, middle, coarse, coarsest = (neck(level).permute(0, 3, 1, 2) for neck, level in pyramid)
        return fine, middle, _flatten_to_tokens(coarse + functional.interpolate(coarsest, scale_factor=2.0))


class RotaryEmbedding(nn.Module):
    """The rotary position embedding, for channels in the order of `_deinterleave_outputs`."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        attention = network.memory_attention
        cos, sin = attention.rotary_emb(network.no_memory_embedding, attention.position_ids)
        self.cos, self.sin = nn.Buffer(cos[0, :, ::2].clone()), nn.Buffer(sin[0, :, ::2].clone())

    def forward(self, tokens: Tensor) -> Tensor:
        even, odd = tokens.chunk(2, dim=-1)
        return torch.cat([even * self.cos - odd * self.sin, odd * self.cos + even * self.sin], dim=-1)


class ChannelNorm(nn.Module):
    """`norm` over the few channels of large maps, for which CUDA's kernel starts a thread block per pixel."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, maps: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self.norm(maps)
        centred = maps.float() - maps.mean(1, keepdim=True, dtype=torch.float32)
        normed = centred * (centred.square().mean(1, keepdim=True) + self.norm.eps).rsqrt()
        return torch.addcmul(self.norm.bias[:, None, None], normed, self.norm.weight[:, None, None])


class MemoryEncoder(nn.Module):
    """Maps tokens, a mask (B, S, S) from 0 to 1 and an absence flag to a memory's values and keys.

    The keys, (B, N, 256) for each attention layer, lack only the temporal code, so they are computed once.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.encoder, self.side = network.memory_encoder, network.backbone_feature_sizes[-1][0]
        for layer in self.encoder.mask_downsampler.layers[:2]:
            layer.layer_norm = ChannelNorm(layer.layer_norm)
        self.scale = network.config.sigmoid_scale_for_mem_enc
        self.bias = network.config.sigmoid_bias_for_mem_enc
        key_layers = (layer.cross_attn_image.k_proj for layer in network.memory_attention.layers)
        self.projections = nn.ModuleList(map(_deinterleave_outputs, key_layers))
        self.rotary = RotaryEmbedding(network)
        shape = torch.Size([1, network.mem_dim, self.side, self.side])
        positions = self.encoder.position_encoding(shape, "cpu", torch.float32)
        self.positions = nn.Buffer(_flatten_to_tokens(positions))
        occlusion = network.occlusion_spatial_embedding_parameter  # None in SAM 2.0
        occlusion = torch.zeros(1, network.mem_dim) if occlusion is None else occlusion.detach()
        self.occlusion = nn.Buffer(occlusion)

    def forward(self, tokens: Tensor, masks: Tensor, is_absent: Tensor) -> Tensors:
        encoder = self.encoder  # its `forward` would also compute `positions` again
        mask_maps = encoder.mask_downsampler(masks[:, None] * self.scale + self.bias)
        maps = encoder.feature_projection(_unflatten_to_maps(tokens, self.side)) + mask_maps
        encoded = encoder.projection(encoder.memory_fuser(maps))
        values = _flatten_to_tokens(encoded) + is_absent[:, None, None] * self.occlusion
        positioned = values + self.positions
        return values, *(self.rotary(project(positioned)) for project in self.projections)


class MemoryAttentionLayer(nn.Module):
    def __init__(self, layer: Any, rotary: RotaryEmbedding, temporal_codes: Tensor) -> None:
        super().__init__()
        self.norms = nn.ModuleList([layer.layer_norm1, layer.layer_norm2, layer.layer_norm3])
        self.feed_forward = nn.Sequential(layer.linear1, layer.activation, layer.linear2)
        self.self_query, self.self_key, self.self_output = _build_projections(layer.self_attn)
        self.query, self.key, self.output = _build_projections(layer.cross_attn_image)
        self.rotary = rotary
        # The prompted frame has the last temporal code, and the others count from the newest.
        temporal_keys = rotary(functional.linear(temporal_codes, self.key.weight)).roll(1, 0)
        self.temporal_keys = nn.Buffer(temporal_keys.detach())

    def forward(self, tokens: Tensor, keys: Tensor, pointers: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        normed = self.norms[0](tokens)
        queries, self_keys = self.rotary(self.self_query(normed)), self.rotary(self.self_key(normed))
        tokens = tokens + self.self_output(_attend(queries, self_keys, normed))
        queries = self.rotary(self.query(self.norms[1](tokens)))
        keys = (keys + self.temporal_keys).flatten(1, 2)
        attended = _attend(queries, torch.cat([keys, self.key(pointers)], 1), values, bias)
        tokens = tokens + self.output(attended)
        return tokens + self.feed_forward(self.norms[2](tokens))


def _build_projections(attention: Any) -> tuple[nn.Linear, nn.Linear, nn.Linear]:
    """Return the query, key and output layers of `attention`. With one head, values fuse into the output."""
    query = _deinterleave_outputs(attention.q_proj, attention.scaling)
    return query, _deinterleave_outputs(attention.k_proj), _fuse_layers(attention.v_proj, attention.o_proj)


class MemoryAttention(nn.Module):
    """Conditions a frame's tokens on the memory bank.

    `values` (B, M, N, 64) and each layer's `keys` (B, M, N, 256) have the prompted frame first, then newest
    to oldest. `pointers` (B, P, 256) have `ages` in frames. `bias`, one value per key, masks the padding.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        attention, side = network.memory_attention, network.backbone_feature_sizes[-1][0]
        shape = torch.Size([1, network.hidden_dim, side, side])
        positions = network.vision_encoder.neck.position_encoding(shape, "cpu", torch.float32)
        self.positions = nn.Buffer(0.1 * _flatten_to_tokens(positions))
        rotary, codes = RotaryEmbedding(network), network.memory_temporal_positional_encoding[:, 0]
        self.layers = nn.ModuleList(MemoryAttentionLayer(layer, rotary, codes) for layer in attention.layers)
        self.norm, self.memory_dim = attention.layer_norm, network.mem_dim
        self.age_projection = network.temporal_positional_encoding_projection_layer
        half, max_age = network.hidden_dim // 2, network.config.max_object_pointers_in_encoder - 1
        self.frequencies = nn.Buffer(POINTER_WAVELENGTH ** (-2 * (torch.arange(half) // 2) / half) / max_age)

    def forward(
        self, tokens: Tensor, pointers: Tensor, ages: Tensor, bias: Tensor, values: Tensor, *keys: Tensor
    ) -> Tensor:
        angles = ages[..., None] * self.frequencies
        pointers = pointers.unflatten(2, (-1, self.memory_dim))
        encoded = pointers + self.age_projection(torch.cat([angles.sin(), angles.cos()], dim=-1))[:, :, None]
        values = torch.cat([values.flatten(1, 2), pointers.flatten(1, 2)], dim=1)
        tokens = tokens + self.positions
        for layer, layer_keys in zip(self.layers, keys, strict=True):
            tokens = layer(tokens, layer_keys, encoded.flatten(1, 2), values, bias[:, None])
        return self.norm(tokens)


class PointPromptDecoder(nn.Module):
    """Returns four masks' logits (B, 4, S / 4, S / 4), predicted IoUs and pointers, and presence log-odds.

    `is_first` is 1 on the prompted frame, and 0 for tokens that are conditioned on the memory bank.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.prompts, self.decoder = network.prompt_encoder, network.mask_decoder
        self.to_pointer, self.side = network.object_pointer_proj, network.backbone_feature_sizes[-1][0]
        self.no_memory, self.no_object = network.no_memory_embedding, network.no_object_pointer
        self.positions = nn.Buffer(network.get_image_wide_positional_embeddings())
        outputs = (self.decoder.obj_score_token, self.decoder.iou_token, self.decoder.mask_tokens)
        self.output_tokens = nn.Buffer(torch.cat([output.weight for output in outputs]))

    def forward(
        self, fine: Tensor, middle: Tensor, tokens: Tensor, points: Tensor, labels: Tensor, is_first: Tensor
    ) -> Tensors:
        tokens = tokens + is_first[:, None, None] * self.no_memory + self.prompts.no_mask_embed.weight
        return self._decode(fine, middle, _unflatten_to_maps(tokens, self.side), points, labels)

    def _decode(self, fine: Tensor, middle: Tensor, maps: Tensor, points: Tensor, labels: Tensor) -> Tensors:
        decoder = self.decoder
        prompts = self.prompts._embed_points(points[:, None], labels[:, None], pad=True)
        queries = torch.cat([self.output_tokens.expand(len(maps), 1, -1, -1), prompts], dim=2)
        outputs, tokens = decoder.transformer(queries, maps, self.positions, None)
        presence_token, iou_token, *mask_tokens = outputs[:, 0, : len(self.output_tokens)].unbind(1)
        maps = decoder.upscale_conv1(_unflatten_to_maps(tokens[:, 0], self.side)) + middle
        maps = decoder.upscale_conv2(decoder.activation(decoder.upscale_layer_norm(maps))) + fine
        heads = zip(decoder.output_hypernetworks_mlps, mask_tokens, strict=True)
        filters = torch.stack([head(token) for head, token in heads], dim=1)
        masks = (filters @ decoder.activation(maps).flatten(2)).unflatten(2, maps.shape[2:])
        log_odds = decoder.pred_obj_score_head(presence_token)
        pointers = self.to_pointer(torch.stack(mask_tokens, dim=1))
        pointers = torch.where(log_odds[:, None] > 0, pointers, self.no_object)
        return masks, decoder.iou_prediction_head(iou_token), pointers, log_odds[:, 0]


class MaskPromptDecoder(PointPromptDecoder):
    """The decoder for a first frame whose prompt is a mask (B, S, S) from 0 to 1."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self.downsample = network.mask_downsample

    def forward(self, fine: Tensor, middle: Tensor, tokens: Tensor, masks: Tensor) -> Tensors:  # type: ignore[override]
        maps = _unflatten_to_maps(tokens, self.side)
        maps = maps + self.prompts.mask_embed(self.downsample(masks[:, None]))
        no_point = torch.full((len(masks), 1), -1, device=masks.device)
        return self._decode(fine, middle, maps, masks.new_zeros(len(masks), 1, 2), no_point)
