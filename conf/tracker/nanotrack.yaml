nanotrack:
  _target_: sotlab.trackers.siamese.variants.NanoTrack
