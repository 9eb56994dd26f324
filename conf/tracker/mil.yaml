mil:
  _target_: sotlab.trackers.opencv.MIL
