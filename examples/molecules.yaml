# Your own molecules: a CSV file with a column of SMILES, and columns of numbers or classes to predict.
#   padlight fit --config examples/molecules.yaml --data.dataset.path train.csv --data.dataset.targets '[logS, weight]'
seed_everything: 0

data:
  dataset:
    class_path: padlight.datasets.MoleculeCSV
  batch_size: 64

model:
  class_path: padlight.TableTask
  init_args:
    model:
      class_path: padlight.GatedMoleculeGNN
      init_args: {hidden_channels: 64, num_layers: 8, dropout: 0.2}
    inputs: [x, edge_index, edge_attr]
    pool: sum
    standardize: true
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 0.004, weight_decay: 0.1}
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.CosineAnnealingLR
      init_args: {T_max: 40}  # Keep this equal to max_epochs.

trainer:
  accelerator: cpu
  max_epochs: 40
  log_every_n_steps: 10
  default_root_dir: runs/molecules
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs/molecules}
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/molecules, filename: best, monitor: val_loss, enable_version_counter: false}
