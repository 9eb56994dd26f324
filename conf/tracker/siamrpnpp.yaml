siamrpnpp:
  _target_: sotlab.trackers.siamese.variants.SiamRPNPP
