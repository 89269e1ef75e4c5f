# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: runs/molecules
      name: lightning_logs
      version: null
      prefix: ''
      flush_logs_every_n_steps: 100
  callbacks:
  - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      dirpath: runs/molecules
      filename: best
      monitor: val_loss
      verbose: false
      save_last: null
      save_top_k: 1
      save_on_exception: false
      save_weights_only: false
      mode: min
      auto_insert_metric_name: true
      every_n_train_steps: null
      train_time_interval: null
      every_n_epochs: null
      save_on_train_epoch_end: null
      enable_version_counter: false
  fast_dev_run: false
  max_epochs: 1
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs/molecules
  enable_autolog_hparams: true
  model_registry: null
data:
  class_path: padlight.PaddedDataModule
  init_args:
    train_dataset: null
    val_dataset: null
    test_dataset: null
    pred_dataset: null
    dataset:
      class_path: padlight.datasets.MoleculeCSV
      init_args:
        path: molecules.csv
        targets:
        - weight
        - kind
        smiles: smiles
        classes: null
        skip_invalid: false
        transform: null
    split:
    - 0.8
    - 0.1
    - 0.1
    split_column: null
    split_group: scaffold
    folds: null
    fold: 0
    seed: null
    batch_size: 8
    budget: null
    shuffle: true
    sampler: null
    drop_last: false
    oversized: error
    masker: null
    levels: null
    follow_batch: null
    exclude_keys: null
    require_mixin: true
    num_workers: 0
model:
  class_path: padlight.TableTask
  init_args:
    model:
      class_path: padlight.MoleculeGNN
      init_args:
        hidden_channels: 2
        num_layers: 1
        dropout: 0.0
    inputs:
    - x
    - edge_index
    - edge_attr
    pool: sum
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.002
        betas:
        - 0.9
        - 0.999
        eps: 1.0e-08
        weight_decay: 0.0
        amsgrad: false
        foreach: null
        maximize: false
        capturable: false
        differentiable: false
        fused: null
        decoupled_weight_decay: false
    lr_scheduler:
      class_path: torch.optim.lr_scheduler.ExponentialLR
      init_args:
        gamma: 0.93
        last_epoch: -1
    standardize: true
ckpt_path: null
weights_only: null
