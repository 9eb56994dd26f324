_target_: sotlab.drift.recover.IdentityDetector
