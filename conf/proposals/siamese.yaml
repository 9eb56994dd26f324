_target_: sotlab.drift.proposals.siamese.SiameseProposals
