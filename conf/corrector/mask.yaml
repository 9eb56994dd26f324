_target_: sotlab.drift.segment.MaskCorrector
# With the detector's model, one SAM 2 serves both.
model: ${oc.select:detector.model,tiny}
