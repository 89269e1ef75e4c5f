# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      dirpath: runs/csv_links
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
  default_root_dir: runs/csv_links
  enable_autolog_hparams: true
  model_registry: null
data:
  class_path: padlight.PaddedLinkDataModule
  init_args:
    data:
      class_path: padlight.datasets.GraphCSV
      init_args:
        path: graph
        targets: null
        features:
        - a
        - b
        id: id
        ends:
        - source
        - target
        edge_features: null
        directed: false
        classes: null
        split:
        - 0.8
        - 0.1
        - 0.1
        split_column: null
        split_group: null
        folds: null
        fold: 0
        seed: 0
        transform: null
    input_train_edges: null
    input_train_labels: null
    input_val_edges: null
    input_val_labels: null
    input_test_edges: null
    input_test_labels: null
    input_pred_edges: null
    input_pred_labels: null
    link_split:
      class_path: torch_geometric.transforms.RandomLinkSplit
      init_args:
        num_val: 0.05
        num_test: 0.1
        is_undirected: true
        key: edge_label
        split_labels: false
        add_negative_train_samples: false
        neg_sampling_ratio: 1.0
        disjoint_train_ratio: 0.3
        edge_types: null
        rev_edge_types: null
    neg_sampling_ratio: 1.0
    neg_sampling: null
    link_sampler: null
    loader: neighbor
    num_neighbors:
    - 10
    - 10
    replace: false
    weight_attr: null
    sample_direction: forward
    batch_size: 512
    budget: null
    eval_loader_kwargs: null
    shuffle: true
    seed: null
    masker: null
    levels: null
    exclude_keys: null
    require_mixin: true
model:
  class_path: padlight.GraphTask
  init_args:
    model:
      class_path: torch_geometric.nn.GCN
      init_args:
        in_channels: -1
        hidden_channels: 4
        num_layers: 2
        out_channels: 4
        dropout: 0.0
        act: relu
        act_first: false
        act_kwargs: null
        norm: null
        norm_kwargs: null
        jk: null
        improved: false
        cached: false
        add_self_loops: null
        normalize: true
        bias: true
        aggr: sum
        aggr_kwargs: null
        flow: source_to_target
        node_dim: -2
        decomposed_layers: 1
    targets:
      class_path: padlight.Target
      init_args:
        key: edge_label
        level: link
        loss:
          class_path: torch.nn.BCEWithLogitsLoss
          init_args:
            weight: null
            size_average: null
            reduce: null
            reduction: mean
            pos_weight: null
        metrics:
          auroc:
            class_path: torchmetrics.classification.BinaryAUROC
            init_args:
              max_fpr: null
              thresholds: null
              ignore_index: null
              validate_args: true
              normalization: sigmoid
              compute_on_cpu: false
              dist_sync_on_step: false
              process_group: null
              dist_sync_fn: null
              distributed_available_fn: null
              sync_on_compute: true
              compute_with_cache: true
        weight: 1.0
        mask: null
        store: null
        output: null
        activation:
          class_path: torch.nn.Sigmoid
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
        weight_decay: 0.0
        amsgrad: false
        foreach: null
        maximize: false
        capturable: false
        differentiable: false
        fused: null
        decoupled_weight_decay: false
    lr_scheduler: null
    input_grads: []
    pair: dot
ckpt_path: null
weights_only: null
