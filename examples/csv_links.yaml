# The links of your own graph: a folder with edges.csv (source, target), and nodes.csv (id, features) if you have any.
#   padlight fit --config examples/csv_links.yaml --data.data.path my_graph
seed_everything: 0

data:
  class_path: padlight.PaddedLinkDataModule
  init_args:
    data:
      class_path: padlight.datasets.GraphCSV
    link_split:  # No link that is scored is among the edges that messages pass over.
      class_path: torch_geometric.transforms.RandomLinkSplit
      init_args:
        num_val: 0.05
        num_test: 0.1
        is_undirected: true
        disjoint_train_ratio: 0.3
        add_negative_train_samples: false
    neg_sampling_ratio: 1.0  # Training draws new negatives in each epoch.
    num_neighbors: [10, 10]
    batch_size: 512

model:
  model:
    class_path: torch_geometric.nn.GCN
    init_args: {in_channels: -1, hidden_channels: 128, num_layers: 2, out_channels: 64}
  pair: dot
  targets:
    class_path: padlight.Target
    init_args:
      key: edge_label
      level: link
      loss:
        class_path: torch.nn.BCEWithLogitsLoss
      activation:
        class_path: torch.nn.Sigmoid
      metrics:
        auroc:
          class_path: torchmetrics.classification.BinaryAUROC
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 1e-2}

trainer:
  accelerator: cpu
  max_epochs: 20
  log_every_n_steps: 1
  default_root_dir: runs/csv_links
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/csv_links, filename: best, monitor: val_loss, enable_version_counter: false}
