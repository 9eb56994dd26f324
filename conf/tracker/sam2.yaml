sam2:
  _target_: sotlab.trackers.sam2.tracker.Sam2
