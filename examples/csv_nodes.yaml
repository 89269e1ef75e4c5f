# The nodes of your own graph: a folder with nodes.csv (id, features, targets) and edges.csv (source, target).
#   padlight fit --config examples/csv_nodes.yaml --data.data.path my_graph --data.data.targets '[role]'
seed_everything: 0

data:
  class_path: padlight.PaddedNodeDataModule
  init_args:
    data:
      class_path: padlight.datasets.GraphCSV
    num_neighbors: [10, 10]
    batch_size: 128
    eval_loader_kwargs: {num_neighbors: [-1, -1], batch_size: 512}

model:
  class_path: padlight.TableTask
  init_args:
    model:
      class_path: torch_geometric.nn.GraphSAGE
      init_args: {in_channels: -1, hidden_channels: 64, num_layers: 2, dropout: 0.2}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 5e-3}

trainer:
  accelerator: cpu
  max_epochs: 30
  log_every_n_steps: 1
  default_root_dir: runs/csv_nodes
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/csv_nodes, filename: best, monitor: val_loss, enable_version_counter: false}
