_target_: sotlab.drift.thesis.detectors.ForegroundDetector
