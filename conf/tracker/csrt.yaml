csrt:
  _target_: sotlab.trackers.opencv.CSRT
