dasiamrpn_big:
  _target_: sotlab.trackers.siamese.variants.DaSiamRPNBig
