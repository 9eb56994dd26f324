_target_: sotlab.drift.proposals.mmdetection.MMDetection
python: ${python}
