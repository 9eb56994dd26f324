dasiamrpn_otb:
  _target_: sotlab.trackers.siamese.variants.DaSiamRPNOTB
