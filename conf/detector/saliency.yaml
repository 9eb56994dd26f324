_target_: sotlab.drift.thesis.detectors.SaliencyDetector
saliency_low: 0.375
saliency_high: 0.625
spatial_sigma: 0.22
salient_threshold: 0.95
smoothing: 10.0
max_segments: 400
