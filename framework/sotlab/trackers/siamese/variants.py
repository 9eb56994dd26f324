"""The Siamese trackers, with their authors' hyperparameters and checkpoints."""

from dataclasses import dataclass
from typing import Any

from sotlab.boxes import Box, Image
from sotlab.inference.weights import WeightFile, define_drive_directory_file, define_drive_file
from sotlab.trackers.siamese.tracker import SiameseTracker, decode_points, round_half_outward
from sotlab.utils.validation import NonNegativeFloat, UnitFloat

SMALL_TARGET_AREA = 0.004  # fraction of the frame's area
DASIAMRPN_DRIVE_ID = "1BtIkp5pB6aqePQGlMb2_Z7bfPy6XEj6H"


@dataclass(kw_only=True, eq=False)
class NanoTrack(SiameseTracker):
    """NanoTrack v3 (Chu), which is small enough for a CPU."""

    penalty: NonNegativeFloat = 0.138
    window_weight: UnitFloat = 0.455
    size_rate: UnitFloat = 0.348

    decode = staticmethod(decode_points)
    weight_file = WeightFile(
        "nanotrackv3.pth",
        url="https://raw.githubusercontent.com/HonglinChu/SiamTrackers/"
        "248663fde6bf7c40190cf10ee396d5662919ecd3/NanoTrack/models/pretrained/nanotrackv3.pth",
        sha256="4f0d25108385a67bdec5fa01ca37c74acb72343b53996dd645fe18b86e512e69",
    )

    @classmethod
    def build_network(cls) -> Any:
        from sotlab.trackers.siamese.architectures import NanoTrackNetwork

        return NanoTrackNetwork()


@dataclass(kw_only=True, eq=False)
class DaSiamRPN(SiameseTracker):
    """DaSiamRPN (Zhu et al., ECCV 2018): the model tuned for VOT."""

    penalty: NonNegativeFloat = 0.04
    window_weight: UnitFloat = 0.44
    size_rate: UnitFloat = 0.45

    initial_centre_shift = 0.0
    rounding = staticmethod(round_half_outward)
    width_scale = 1
    weight_file = define_drive_directory_file("SiamRPNVOT.model", DASIAMRPN_DRIVE_ID)

    @classmethod
    def build_network(cls) -> Any:
        from sotlab.trackers.siamese.architectures import DaSiamRPNNetwork

        return DaSiamRPNNetwork(cls.width_scale)

    def get_search_size(self, image: Image, box: Box) -> int:
        return 271


@dataclass(kw_only=True, eq=False)
class DaSiamRPNOTB(DaSiamRPN):
    penalty: NonNegativeFloat = 0.22
    window_weight: UnitFloat = 0.4
    size_rate: UnitFloat = 0.3

    weight_file = define_drive_directory_file("SiamRPNOTB.model", DASIAMRPN_DRIVE_ID)


@dataclass(kw_only=True, eq=False)
class DaSiamRPNBig(DaSiamRPN):
    """DaSiamRPN with twice the channels, and a larger search region for small targets."""

    penalty: NonNegativeFloat = 0.055
    window_weight: UnitFloat = 0.42
    size_rate: UnitFloat = 0.295

    width_scale = 2
    weight_file = define_drive_file("SiamRPNBIG.model", "1-vNVZxfbIplXHrqMHiJJYWXYWsOIvGsf")

    def get_search_size(self, image: Image, box: Box) -> int:
        return 287 if box[2] * box[3] < SMALL_TARGET_AREA * image.shape[0] * image.shape[1] else 271


@dataclass(kw_only=True, eq=False)
class SiamRPNPP(SiameseTracker):
    """SiamRPN++ (Li et al., CVPR 2019) with its ResNet-50 backbone."""

    penalty: NonNegativeFloat = 0.05
    window_weight: UnitFloat = 0.42
    size_rate: UnitFloat = 0.38

    has_level_weights = True
    weight_file = define_drive_directory_file("siamrpnpp/model.pth", "1Q4-1563iPwV6wSf_lBHDj5CPFiGSlEPG")

    @classmethod
    def build_network(cls) -> Any:
        from sotlab.trackers.siamese.architectures import SiamRPNPPNetwork

        return SiamRPNPPNetwork(cls.has_level_weights)


@dataclass(kw_only=True, eq=False)
class SiamRPNPPOTB(SiamRPNPP):
    penalty: NonNegativeFloat = 0.24
    window_weight: UnitFloat = 0.5
    size_rate: UnitFloat = 0.25

    has_level_weights = False
    weight_file = define_drive_directory_file("siamrpnpp_otb/model.pth", "1Cx_oHu6o0gNeH7F9zZrgevfAGdyWC4D5")
