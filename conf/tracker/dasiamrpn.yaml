dasiamrpn:
  _target_: sotlab.trackers.siamese.variants.DaSiamRPN
