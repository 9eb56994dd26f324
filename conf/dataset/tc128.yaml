_target_: sotlab.datasets.otb.TC128
