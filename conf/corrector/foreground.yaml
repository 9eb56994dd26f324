_target_: sotlab.drift.thesis.rpn.ForegroundCorrector
