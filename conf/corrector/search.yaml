_target_: sotlab.drift.recover.SearchCorrector
