_target_: sotlab.datasets.lasot.TNL2K
