kcf:
  _target_: sotlab.trackers.opencv.KCF
