_target_: sotlab.config.composition.combine_datasets
datasets: [otb, vot, nfs]
data_root: ${data_root}
settings: {}
