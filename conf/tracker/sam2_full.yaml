sam2_full:
  _target_: sotlab.trackers.sam2.tracker.Sam2Full
