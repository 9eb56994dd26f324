_target_: sotlab.protocols.reset.Reset
