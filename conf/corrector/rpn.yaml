_target_: sotlab.drift.thesis.correctors.ProposalCorrector
