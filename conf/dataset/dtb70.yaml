_target_: sotlab.datasets.otb.DTB70
