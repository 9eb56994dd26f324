mosse:
  _target_: sotlab.trackers.opencv.MOSSE
