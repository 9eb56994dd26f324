auc:
  _target_: sotlab.measures.one_pass.SuccessArea
