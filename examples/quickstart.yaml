# A GIN that predicts the measured activity of 1,017 molecules from ChEMBL.
seed_everything: 0

data:
  dataset:
    class_path: padlight.datasets.ChEMBLActivity
  split: [0.8, 0.1, 0.1]
  batch_size: 32

model:
  model:
    class_path: torch_geometric.nn.GIN
    init_args: {in_channels: 20, hidden_channels: 64, num_layers: 4, norm: batch_norm}
  pool: mean
  head:
    class_path: torch.nn.Linear
    init_args: {in_features: 64, out_features: 1}
  targets:
    class_path: padlight.Target
    init_args:
      key: "y"
      level: graph
      loss:
        class_path: torch.nn.MSELoss
      metrics:
        rmse:
          class_path: torchmetrics.MeanSquaredError
          init_args: {squared: false}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 0.003}
  lr_scheduler:
    class_path: torch.optim.lr_scheduler.CosineAnnealingLR
    init_args: {T_max: 40}

trainer:
  accelerator: cpu
  strategy: static
  max_epochs: 40
  log_every_n_steps: 10
  default_root_dir: runs/quickstart
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs/quickstart}
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/quickstart, filename: best, monitor: val_rmse, enable_version_counter: false}
