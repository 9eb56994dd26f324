"""The networks of DaSiamRPN, NanoTrack and SiamRPN++. Attribute names are the authors' checkpoint keys."""

from collections import OrderedDict
from itertools import chain

import torch
from torch import Tensor, nn

from sotlab.trackers.siamese.network import SiameseNetwork, build_conv_norm, correlate

ANCHOR_COUNT = 5

NANO_CHANNELS, TEMPLATE_CELLS, TOWER_DEPTH = 96, 64, 6
# Kernel size, stride, channels (input, hidden, output, squeeze-and-excitation), activation.
MOBILENET_BLOCKS = (
    (3, 2, (16, 16, 16, 8), nn.ReLU),
    (3, 2, (16, 72, 24, 0), nn.ReLU),
    (3, 1, (24, 88, 24, 0), nn.ReLU),
    (5, 2, (24, 96, 40, 24), nn.Hardswish),
    (5, 1, (40, 240, 40, 64), nn.Hardswish),
    (5, 1, (40, 240, 40, 64), nn.Hardswish),
    (5, 1, (40, 120, 48, 32), nn.Hardswish),
    (5, 1, (48, 144, 48, 40), nn.Hardswish),
    (5, 1, (48, 288, 96, 72), nn.Hardswish),
)

RPNPP_CHANNELS = 256
LEVELS = {2: 512, 3: 1024, 4: 2048}  # channels by ResNet stage
TEMPLATE_CENTRE = slice(4, 11)


class DaSiamRPNNetwork(SiameseNetwork):
    """An AlexNet without padding, and a region proposal head with dense correlation.

    `scale` multiplies every channel count: 1 for the VOT and OTB models, and 2 for BIG.
    """

    def __init__(self, scale: int) -> None:
        super().__init__()
        first, narrow, wide = 96 * scale, 256 * scale, 384 * scale
        self.featureExtract = nn.Sequential(
            *(*build_conv_norm(3, first, 11, bias=True, stride=2), nn.MaxPool2d(3, 2), nn.ReLU(inplace=True)),
            *(*build_conv_norm(first, narrow, 5, bias=True), nn.MaxPool2d(3, 2), nn.ReLU(inplace=True)),
            *(*build_conv_norm(narrow, wide, 3, bias=True), nn.ReLU(inplace=True)),
            *(*build_conv_norm(wide, wide, 3, bias=True), nn.ReLU(inplace=True)),
            *build_conv_norm(wide, narrow, 3, bias=True),
        )
        self.conv_cls1 = nn.Conv2d(narrow, narrow * 2 * ANCHOR_COUNT, 3)
        self.conv_r1 = nn.Conv2d(narrow, narrow * 4 * ANCHOR_COUNT, 3)
        self.conv_cls2, self.conv_r2 = nn.Conv2d(narrow, narrow, 3), nn.Conv2d(narrow, narrow, 3)
        self.regress_adjust = nn.Conv2d(4 * ANCHOR_COUNT, 4 * ANCHOR_COUNT, 1)

    def extract_features(self, images: Tensor) -> Tensor:
        return self.featureExtract(images.float())

    def compute_kernels(self, features: Tensor) -> tuple[Tensor, ...]:
        channels = features.shape[1]
        return tuple(layer(features).unflatten(1, (-1, channels)) for layer in (self.conv_cls1, self.conv_r1))

    def predict_maps(self, features: Tensor, *kernels: Tensor) -> tuple[Tensor, Tensor]:
        class_kernels, box_kernels = kernels
        logits = correlate(self.conv_cls2(features), class_kernels)
        return logits, self.regress_adjust(correlate(self.conv_r2(features), box_kernels))


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        squeeze, excite = nn.Linear(channels, squeezed), nn.Linear(squeezed, channels)
        self.fc = nn.Sequential(squeeze, nn.ReLU(), excite, nn.Hardsigmoid())

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.fc(maps.mean((2, 3)))[:, :, None, None]


class InvertedResidual(nn.Module):
    def __init__(self, kernel: int, stride: int, channels: tuple[int, ...], activation: type) -> None:
        super().__init__()
        inputs, hidden, outputs, squeezed = channels
        depthwise = build_conv_norm(hidden, hidden, kernel, stride=stride, padding=kernel // 2, groups=hidden)
        gate = SqueezeExcite(hidden, squeezed) if squeezed else nn.Identity()
        if hidden == inputs:
            layers = [*depthwise, activation(), gate]
        else:
            layers = [*build_conv_norm(inputs, hidden, 1), activation(), *depthwise, gate, activation()]
        self.conv = nn.Sequential(*layers, *build_conv_norm(hidden, outputs, 1))
        self.has_residual = stride == 1 and inputs == outputs

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv(maps) + maps if self.has_residual else self.conv(maps)


class Correlation(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv_kernel = nn.Sequential(*build_conv_norm(NANO_CHANNELS, NANO_CHANNELS, 1, bias=True))
        self.conv_search = nn.Sequential(*build_conv_norm(NANO_CHANNELS, NANO_CHANNELS, 1, bias=True))


class DepthwiseCorrelation(Correlation):
    def compute_kernel(self, template: Tensor) -> Tensor:
        return self.conv_kernel(template)[:, :, None, 2:6, 2:6]

    def forward(self, search: Tensor, kernel: Tensor) -> Tensor:
        return correlate(self.conv_search(search), kernel, padding=1)


class ChannelAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(channels, channels, 1), nn.Conv2d(channels, channels, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.fc2(self.fc1(maps.mean((2, 3), keepdim=True)).relu()).sigmoid()


class PixelwiseCorrelation(Correlation):
    def __init__(self) -> None:
        super().__init__()
        self.CA_layer = ChannelAttention(TEMPLATE_CELLS)
        self.conv = nn.Sequential(*_build_separable_conv(TEMPLATE_CELLS, 2, padding=0, bias=True))

    def compute_kernel(self, template: Tensor) -> Tensor:
        return self.conv_kernel(template).flatten(2)

    def forward(self, search: Tensor, kernel: Tensor) -> Tensor:
        products = self.conv_search(search).permute(0, 2, 3, 1) @ kernel[:, None]
        return self.conv(self.CA_layer(products.permute(0, 3, 1, 2)))


def _build_separable_conv(channels: int, kernel: int, padding: int, bias: bool = False) -> list[nn.Module]:
    depthwise = build_conv_norm(channels, channels, kernel, padding=padding, groups=channels)
    return [*depthwise, nn.ReLU6(), *build_conv_norm(channels, channels, 1, bias)]


def _build_tower() -> nn.Sequential:
    blocks = (_build_separable_conv(NANO_CHANNELS, 3, padding=1) for _ in range(TOWER_DEPTH))
    return nn.Sequential(*chain.from_iterable(blocks))


class NanoTrackHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.corr_pw_cls, self.corr_pw_reg = PixelwiseCorrelation(), PixelwiseCorrelation()
        self.corr_dw_cls, self.corr_dw_reg = DepthwiseCorrelation(), DepthwiseCorrelation()
        self.correlations = self.corr_pw_cls, self.corr_dw_cls, self.corr_pw_reg, self.corr_dw_reg
        self.down_cls = nn.Sequential(nn.Conv2d(TEMPLATE_CELLS + NANO_CHANNELS, NANO_CHANNELS, 1))
        self.down_reg = nn.Sequential(nn.Conv2d(TEMPLATE_CELLS + NANO_CHANNELS, NANO_CHANNELS, 1))
        self.cls_tower, self.bbox_tower = _build_tower(), _build_tower()
        self.cls_logits = nn.Sequential(nn.Conv2d(NANO_CHANNELS, 2, 1))
        self.bbox_pred = nn.Sequential(nn.Conv2d(NANO_CHANNELS, 4, 1))

    def forward(self, search: Tensor, *kernels: Tensor) -> tuple[Tensor, Tensor]:
        maps = [layer(search, kernel) for layer, kernel in zip(self.correlations, kernels, strict=True)]
        logits = self.cls_logits(self.cls_tower(self.down_cls(torch.cat(maps[:2], dim=1))))
        return logits, self.bbox_pred(self.bbox_tower(self.down_reg(torch.cat(maps[2:], dim=1)))).exp()


class NanoTrackNetwork(SiameseNetwork):
    """A shortened MobileNetV3-Small, and a head with pixel-wise and depthwise correlation."""

    def __init__(self) -> None:
        super().__init__()
        stem = nn.Sequential(*build_conv_norm(3, 16, 3, stride=2, padding=1), nn.Hardswish())
        blocks = nn.Sequential(stem, *(InvertedResidual(*block) for block in MOBILENET_BLOCKS))
        self.backbone = nn.ModuleDict({"features": blocks})
        # The checkpoint holds a neck that the authors never apply.
        self.neck = _build_neck(NANO_CHANNELS, NANO_CHANNELS)
        self.ban_head = NanoTrackHead()

    def extract_features(self, images: Tensor) -> Tensor:
        return self.backbone["features"](images.float())

    def compute_kernels(self, features: Tensor) -> tuple[Tensor, ...]:
        return tuple(layer.compute_kernel(features) for layer in self.ban_head.correlations)

    def predict_maps(self, features: Tensor, *kernels: Tensor) -> tuple[Tensor, Tensor]:
        return self.ban_head(features, *kernels)


def _build_neck(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict(downsample=nn.Sequential(*build_conv_norm(inputs, outputs, 1))))


class Bottleneck(nn.Module):
    """`shortcut` is the kernel size of the projection in a stage's first block; 0 is the identity."""

    def __init__(self, inputs: int, inner: int, dilation: int, stride: int = 1, shortcut: int = 0) -> None:
        super().__init__()
        spacing = {"stride": stride, "dilation": dilation, "padding": dilation if stride == 1 else 0}
        self.conv1, self.bn1 = build_conv_norm(inputs, inner, 1)
        self.conv2, self.bn2 = build_conv_norm(inner, inner, 3, False, **spacing)
        self.conv3, self.bn3 = build_conv_norm(inner, 4 * inner, 1)
        self.downsample = nn.Sequential()
        if shortcut:
            options = spacing if shortcut > 1 else {}
            self.downsample.extend(build_conv_norm(inputs, 4 * inner, shortcut, False, **options))

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_())).relu_()
        return self.bn3(self.conv3(inner)).add_(self.downsample(maps)).relu_()


def _build_stage(first: Bottleneck, block_count: int, inner: int, dilation: int) -> nn.Sequential:
    return nn.Sequential(first, *(Bottleneck(4 * inner, inner, dilation) for _ in range(block_count - 1)))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = build_conv_norm(3, 64, 7, stride=2)
        self.pool = nn.MaxPool2d(3, 2, padding=1)
        self.layer1 = _build_stage(Bottleneck(64, 64, dilation=1, shortcut=1), 3, 64, dilation=1)
        self.layer2 = _build_stage(Bottleneck(256, 128, dilation=1, stride=2, shortcut=3), 4, 128, dilation=1)
        self.layer3 = _build_stage(Bottleneck(512, 256, dilation=1, shortcut=3), 6, 256, dilation=2)
        self.layer4 = _build_stage(Bottleneck(1024, 512, dilation=2, shortcut=3), 3, 512, dilation=4)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        second = self.layer2(self.layer1(self.pool(self.bn1(self.conv1(images)).relu_())))
        third = self.layer3(second)
        return second, third, self.layer4(third)


class HeadBranch(nn.Module):
    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        self.conv_kernel = nn.Sequential(*build_conv_norm(channels, channels, 3), nn.ReLU(inplace=True))
        self.conv_search = nn.Sequential(*build_conv_norm(channels, channels, 3), nn.ReLU(inplace=True))
        hidden = (*build_conv_norm(channels, channels, 1), nn.ReLU(inplace=True))
        self.head = nn.Sequential(*hidden, nn.Conv2d(channels, outputs, 1))

    def compute_kernel(self, template: Tensor) -> Tensor:
        return self.conv_kernel(template[:, :, TEMPLATE_CENTRE, TEMPLATE_CENTRE])[:, :, None]

    def forward(self, search: Tensor, kernel: Tensor) -> Tensor:
        return self.head(correlate(self.conv_search(search), kernel))


class MultiLevelHead(nn.Module):
    def __init__(self, has_level_weights: bool) -> None:
        super().__init__()
        class_branches = [HeadBranch(RPNPP_CHANNELS, 2 * ANCHOR_COUNT) for _ in LEVELS]
        box_branches = [HeadBranch(RPNPP_CHANNELS, 4 * ANCHOR_COUNT) for _ in LEVELS]
        self.branches = class_branches + box_branches
        for level, classes, boxes in zip(LEVELS, class_branches, box_branches, strict=True):
            self.add_module(f"rpn{level}", nn.ModuleDict({"cls": classes, "loc": boxes}))
        # The OTB checkpoint has no level weights, so these zeros give the unweighted mean.
        self.cls_weight = nn.Buffer(torch.zeros(len(LEVELS)), persistent=has_level_weights)
        self.loc_weight = nn.Buffer(torch.zeros(len(LEVELS)), persistent=has_level_weights)

    def forward(self, levels: tuple[Tensor, ...], *kernels: Tensor) -> tuple[Tensor, Tensor]:
        inputs = zip(self.branches, levels * 2, kernels, strict=True)
        maps = [branch(search, kernel) for branch, search, kernel in inputs]
        class_maps, box_maps = maps[: len(LEVELS)], maps[len(LEVELS) :]
        return _fuse_levels(class_maps, self.cls_weight), _fuse_levels(box_maps, self.loc_weight)


def _fuse_levels(maps: list[Tensor], weights: Tensor) -> Tensor:
    return (torch.stack(maps, dim=-1) * weights.softmax(0)).sum(-1)


class SiamRPNPPNetwork(SiameseNetwork):
    """A ResNet-50 of stride 8, and a head with depthwise correlation on each of its last stages."""

    def __init__(self, has_level_weights: bool) -> None:
        super().__init__()
        self.backbone = ResNet()
        necks = {f"downsample{level}": _build_neck(width, RPNPP_CHANNELS) for level, width in LEVELS.items()}
        self.neck = nn.ModuleDict(necks)
        self.rpn_head = MultiLevelHead(has_level_weights)

    def extract_features(self, images: Tensor) -> tuple[Tensor, ...]:
        levels = zip(self.neck.values(), self.backbone(images.float()), strict=True)
        return tuple(neck(maps) for neck, maps in levels)

    def compute_kernels(self, features: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        inputs = zip(self.rpn_head.branches, features * 2, strict=True)
        return tuple(branch.compute_kernel(template) for branch, template in inputs)

    def predict_maps(self, features: tuple[Tensor, ...], *kernels: Tensor) -> tuple[Tensor, Tensor]:
        return self.rpn_head(features, *kernels)
