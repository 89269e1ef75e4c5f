# lightning.pytorch==2.3.3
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
      save_dir: runs/nodes
      name: lightning_logs
      version: null
      prefix: ''
      flush_logs_every_n_steps: 100
  callbacks:
  - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      dirpath: runs/nodes
      filename: best
      monitor: val_loss
      verbose: false
      save_last: null
      save_top_k: 1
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
  log_every_n_steps: 1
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
  default_root_dir: runs/nodes
model:
  class_path: padlight.GraphTask
  init_args:
    model:
      class_path: torch_geometric.nn.GraphSAGE
      init_args:
        in_channels: 34
        hidden_channels: 4
        num_layers: 2
        out_channels: 4
        dropout: 0.5
        act: relu
        act_first: false
        act_kwargs: null
        norm: null
        norm_kwargs: null
        jk: null
        aggr: mean
        normalize: false
        root_weight: true
        project: false
        bias: true
        aggr_kwargs: null
        flow: source_to_target
        node_dim: -2
        decomposed_layers: 1
    targets:
      class_path: padlight.Target
      init_args:
        key: y
        level: node
        loss:
          class_path: torch.nn.CrossEntropyLoss
          init_args:
            weight: null
            size_average: null
            ignore_index: -100
            reduce: null
            reduction: mean
            label_smoothing: 0.0
        metrics: null
        weight: 1.0
        mask: null
        store: null
        output: null
        activation: null
    inputs:
    - x
    - edge_index
    pool: null
    head: null
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.01
        betas:
        - 0.9
        - 0.999
        eps: 1.0e-08
        weight_decay: 0.005
        amsgrad: false
        foreach: null
        maximize: false
        capturable: false
        differentiable: false
        fused: null
    lr_scheduler: null
    input_grads: []
    pair: null
data:
  class_path: padlight.PaddedNodeDataModule
  init_args:
    data:
      class_path: torch_geometric.datasets.KarateClub
      init_args:
        transform:
          class_path: torch_geometric.transforms.RandomNodeSplit
          init_args:
            split: train_rest
            num_splits: 1
            num_train_per_class: 20
            num_val: 9
            num_test: 9
            key: y
    input_train_nodes: null
    input_val_nodes: null
    input_test_nodes: null
    input_pred_nodes: null
    node_sampler: null
    partitions: null
    num_parts: null
    loader: neighbor
    num_neighbors:
    - 10
    - 5
    replace: false
    weight_attr: null
    sample_direction: forward
    batch_size: 35
    budget: null
    eval_loader_kwargs:
      loader: full
    shuffle: true
    seed: null
    masker: null
    levels: null
    exclude_keys: null
    require_mixin: true
ckpt_path: null
