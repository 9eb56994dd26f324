_target_: sotlab.drift.segment.MaskDetector
