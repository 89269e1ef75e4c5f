"""Every patch of another library. ``python tests/patch_table.py`` writes docs/patches.md from this file.

To add one, declare it here, and apply it with one of the methods of ``Patch``. Those of the scope ``ON_INSTANCE``
change one object that belongs to a run, so they need no lock and are only listed.
"""

from padlight.compat.registry import Patch

AT_IMPORT = "From `import padlight` on"
IN_TRACE = "While a step is traced or recorded"
IN_EAGER_STEP = "During an eager step that has an axis of one row"
IN_COMPILER = "While a trace is compiled"
IN_EXPORT = "While a module is exported for any batch size"
SETTING = "Settings of the whole process"
ON_INSTANCE = "Single objects of a run"

_LIGHTNING = "https://github.com/Lightning-AI/pytorch-lightning/blob/master/src/lightning/pytorch"
_METRIC = "https://github.com/Lightning-AI/torchmetrics/blob/master/src/torchmetrics/metric.py"
_PYG = "https://github.com/pyg-team/pytorch_geometric/blob/master/torch_geometric"
_PYTHON = "https://github.com/python/cpython/blob/main"
_TORCH = "https://github.com/pytorch/pytorch/blob/main/torch"

DEFAULT_STRATEGY = Patch(
    "Lightning's `_AcceleratorConnector._choose_strategy`",
    AT_IMPORT,
    "Lightning gives an accelerator that it does not know the CPU's strategy, and has no public way to name another. "
    "Only `IPUAccelerator` gets a different answer.",
    f"{_LIGHTNING}/trainer/connectors/accelerator_connector.py",
)
TWINS = Patch(
    "`__init__`, `fit`, `validate`, `test` and `predict` of `pytorch_lightning.Trainer`",
    AT_IMPORT,
    "That package has classes of its own, and takes no others. Each of padlight's objects that it is given gets a "
    "subclass with those as bases. Other arguments pass unchanged.",
    f"{_LIGHTNING}/trainer/trainer.py",
)
SPAWNED_RESULTS = Patch(
    "Lightning's `_MultiProcessingLauncher.get_extra_results` and `update_main_process_results`",
    AT_IMPORT,
    "After `ddp_spawn`, the module in the main process needs the metric results and the split of the first process. "
    "They travel under one more key.",
    f"{_LIGHTNING}/strategies/launchers/multiprocessing.py",
)
MISSING_SEARCH = Patch(
    "Only if PyG lacks its compiled extra for neighbour searches: `torch.ops.pyg.knn`, `torch.ops.pyg.radius` and "
    "PyG's flags `WITH_KNN` and `WITH_RADIUS`, or before PyG 2.8 the names `torch_cluster`, `knn` and `knn_graph` in "
    "its `pool`, `edge_conv`, `gravnet_conv` and `x_conv`",
    AT_IMPORT,
    "`DynamicEdgeConv` raises an ImportError as soon as it is built, which is before any step. padlight's search takes "
    "the place of that error, so no call that worked before changes.",
    f"{_PYG}/nn/pool/__init__.py",
)
TORCH_CLUSTER = Patch(
    "Only if PyG uses it: torch-cluster's `knn`, `knn_graph`, `radius` and `radius_graph`",
    IN_TRACE,
    "They branch on the number of graphs, and the size of their result has no bound that a trace could see.",
    "https://github.com/rusty1s/pytorch_cluster/blob/master/torch_cluster/radius.py",
)
DENSE_BATCH = Patch(
    "PyG's `to_dense_batch`",
    IN_TRACE,
    "It branches on whether the width cuts a graph, and its mask forgets how many rows it selects.",
    f"{_PYG}/utils/_to_dense_batch.py",
)
DENSE_ATTENTION = Patch(
    "`torch.nn.MultiheadAttention.forward`",
    IN_TRACE,
    "On the result of `to_dense_batch`, nearly all of its work would be on padding.",
    f"{_TORCH}/nn/modules/activation.py",
)
DENSE_ADJACENCY = Patch(
    "PyG's `to_dense_adj`",
    IN_TRACE,
    "It branches on whether the width cuts a graph.",
    f"{_PYG}/utils/_to_dense_adj.py",
)
SPARSE_MATRICES = Patch(
    "PyG's `to_edge_index`, `set_sparse_value`, `ptr2index`, `to_torch_coo_tensor`, `to_torch_csr_tensor` and "
    "`to_torch_csc_tensor`",
    IN_TRACE,
    "They build torch.sparse tensors, which cannot be padded. The stand-ins keep a matrix as its entries.",
    f"{_PYG}/utils/sparse.py",
)
HYPERGRAPH_COUNTS = Patch(
    "PyG's `HyperGraphData.num_edges` and `num_nodes`",
    IN_TRACE,
    "They loop over the entries of `edge_index` in Python.",
    f"{_PYG}/data/hypergraph_data.py",
)
PROPAGATE_TEMPLATES = Patch(
    "PyG's `MessagePassing._set_jittable_templates`",
    IN_TRACE,
    "For a layer that is made inside the step, it would read and write files. The layer computes the same without it.",
    f"{_PYG}/nn/conv/message_passing.py",
)
SORTED_INDEX = Patch(
    "PyG's `Aggregation.assert_sorted_index`",
    IN_TRACE,
    "It reads the values of the index. The stand-in checks them in each replay, unless they are known to be sorted.",
    f"{_PYG}/nn/aggr/base.py",
)
SORT_AGGREGATION = Patch(
    "PyG's `SortAggregation.forward`",
    IN_TRACE,
    "It branches on the size of the largest group.",
    f"{_PYG}/nn/aggr/sort.py",
)
LCM_AGGREGATION = Patch(
    "PyG's `LCMAggregation.forward`",
    IN_TRACE,
    "The number of rounds of its loop depends on the size of the largest group.",
    f"{_PYG}/nn/aggr/lcm.py",
)
RGCN = Patch(
    "PyG's `RGCNConv.forward`",
    IN_TRACE,
    "Its loop over relations would give each relation the capacity of all edges.",
    f"{_PYG}/nn/conv/rgcn_conv.py",
)
HETERO_LINEAR = Patch(
    "PyG's `HeteroLinear.forward`",
    IN_TRACE,
    "It splits the rows by type in a Python loop.",
    f"{_PYG}/nn/dense/linear.py",
)
EXTENSIONS = Patch(
    "The name `is_compiling` in the files of PyG's `scatter`, `segment`, `softmax`, `index_sort`, `HeteroDictLinear`, "
    "`RGCNConv` and `ToHeteroLinear`",
    IN_TRACE,
    "They call `torch_scatter` or `pyg-lib` if it is installed, where a trace cannot follow. Told that they are being "
    "compiled, they use torch's operators.",
    f"{_PYG}/utils/_scatter.py",
)
PYG_BATCH_NORM = Patch(
    "PyG's `BatchNorm.forward`",
    IN_TRACE,
    "With `allow_single_element`, it branches on the number of rows.",
    f"{_PYG}/nn/norm/batch_norm.py",
)
TOP_K = Patch(
    "PyG's `topk` and `FilterEdges.forward`",
    IN_TRACE,
    "Readouts would wait for their counts.",
    f"{_PYG}/nn/pool/select/topk.py",
)
VISNET = Patch(
    "ViSNet's `NeighborEmbedding.forward`",
    IN_TRACE,
    "It branches on self-loops.",
    f"{_PYG}/nn/models/visnet.py",
)
REVERSIBLE = Patch(
    "The name `np` in PyG's `rev_gnn`",
    IN_TRACE,
    "It multiplies a shape out with NumPy, to free and restore memory, which would fix the number of rows.",
    f"{_PYG}/nn/models/rev_gnn.py",
)
BATCH_NORM = Patch(
    "torch's `_BatchNorm.forward`",
    IN_TRACE,
    "A batch of one row must leave the running statistics alone, without a branch on the number of rows.",
    f"{_TORCH}/nn/modules/batchnorm.py",
)
CUSTOM_FUNCTIONS = Patch(
    "`apply` of `torch.autograd.Function`, or before torch 2.14 of its base class",
    IN_TRACE,
    "The call does not reach a function mode, so its `forward` and `backward` would not be lowered.",
    f"{_TORCH}/autograd/function.py",
)
EARLY_APPLY = Patch(
    "From torch 2.14 on: `BackwardCFunction.__init__`",
    IN_TRACE,
    "An `apply` that was looked up before the trace cannot be replaced. This notices its call, which is then refused.",
    f"{_TORCH}/autograd/function.py",
)
SCRIPTS = Patch(
    "`__call__` of TorchScript's functions and methods",
    IN_TRACE,
    "Compiled code does not reach a function mode, so the script's graph is run in Python instead.",
    f"{_TORCH}/csrc/jit/python/script_init.cpp",
)
SHAPES = Patch(
    "`torch.broadcast_shapes`",
    IN_TRACE,
    "It takes no tensor, and so does not reach a function mode.",
    f"{_TORCH}/functional.py",
)
CHECKPOINT = Patch(
    "`torch.utils.checkpoint.checkpoint`",
    IN_TRACE,
    "It runs the function a second time in the backward pass, where that would not be lowered.",
    f"{_TORCH}/utils/checkpoint.py",
)
EARLY_SYMBOLS = Patch(
    "On torch 2.0 only: `randint`, `randperm`, `eye`, `linspace`, `triu_indices`, `tril_indices`, `topk`, `kthvalue`, "
    "`bincount`, `roll`, `multinomial`, `repeat_interleave`, `one_hot`, `_convert_indices_from_coo_to_csr` and "
    "`Tensor.__setitem__`",
    IN_TRACE,
    "Their argument parser rejects a symbolic size before a function mode sees the call.",
    f"{_TORCH}/overrides.py",
)
METRIC_CALLS = Patch(
    "`__getattribute__` of torchmetrics' `Metric` and `MetricCollection`",
    IN_TRACE,
    "Calls to a metric, and later reads of its state, are made after each replay. A metric holds its own wrapper "
    "of `update`, which a patch of that method would miss.",
    _METRIC,
)
NEW_METRICS = Patch(
    "torchmetrics' `Metric.__init__`",
    IN_TRACE,
    "A metric that the step builds would be built only once, so the step is refused.",
    _METRIC,
)
MODULE_LOGS = Patch(
    "`log`, `log_dict` and `print`, on the class of each `LightningModule` in the model",
    IN_TRACE,
    "These calls are recorded, and made after each replay.",
    f"{_LIGHTNING}/core/module.py",
)
LOGGED_VALUES = Patch(
    "`callback_metrics`, `logged_metrics` and `progress_bar_metrics` of Lightning's `Trainer`",
    IN_TRACE,
    "Once the step has logged something, they are read after each replay, when that call has been made.",
    f"{_LIGHTNING}/trainer/trainer.py",
)
LOGGER_CALLS = Patch(
    "`debug`, `info`, `warning`, `error`, `critical` and `log` of `logging.Logger`",
    IN_TRACE,
    "The messages of your own loggers are recorded, and emitted after each replay.",
    f"{_PYTHON}/Lib/logging/__init__.py",
)
UNSEEN_STATE = Patch(
    "Each function that the step names and that reads a clock, a file or other state outside Python's objects, such "
    "as `time.time` or `open`, and each function of `torchmetrics.functional` or `sklearn.metrics` that it names",
    IN_TRACE,
    "Such state would be read only once, so a call from the step is refused. A metric is computed after each replay.",
    f"{_PYTHON}/Doc/library/functions.rst",
)
SHADOWS = Patch(
    "In the globals of the files that the step runs: `len`, `min`, `max`, `sum`, `print`, `int`, `float`, `getattr` "
    "and its kind, `math` and its functions, and any function above that the file has imported by name",
    IN_TRACE,
    "The builtins can only return plain numbers, which would fix a size, and a computed name has to be noted. "
    "Another thread gets stock results from the stand-ins, but `type(x) is int` is false in a file while its "
    "`int` is shadowed.",
    f"{_PYTHON}/Doc/library/functions.rst",
)
SINGLE_ROW = Patch(
    "torch's `_BatchNorm.forward`",
    IN_EAGER_STEP,
    "A short last batch may have a single row, on which torch raises. The running statistics serve instead, as they "
    "do in a trace.",
    f"{_TORCH}/nn/modules/batchnorm.py",
)
SCHEDULER = Patch(
    "Before torch 2.14 only: Inductor's `SchedulerNode.recompute_size_and_body`",
    IN_COMPILER,
    "When Inductor reshapes a CPU loop to fuse it, it forgets that the loop waits for a scatter into its input, and "
    "computes wrong gradients.",
    "https://github.com/pytorch/pytorch/pull/185873",
)
INDEX_LOOPS = Patch(
    "Inductor's `TilingSelect._select_tiling_indices`",
    IN_COMPILER,
    "Inductor vectorises a CPU's loops over a vector of indices, which makes them slower to run and to compile.",
    f"{_TORCH}/_inductor/codegen/cpp.py",
)
CPP_BUILDER = Patch(
    "Inductor's `CppBuilder.build`",
    IN_COMPILER,
    "Inductor compiles a library's two files one after the other.",
    f"{_TORCH}/_inductor/cpp_builder.py",
)
VECTOR_PROBES = Patch(
    "Inductor's `valid_vec_isa_list`",
    IN_COMPILER,
    "Inductor waits for test programs to compile, which can be done while it lowers the graph. "
    "Another thread that asks meanwhile waits for the same answer.",
    f"{_TORCH}/_inductor/cpu_vec_isa.py",
)
EXPORT_SHADOWS = Patch(
    "In the globals of the files that the module runs, yours and PyG's: `len` and `int`",
    IN_EXPORT,
    "The builtins would fix a size, such as PyG's `int(batch.max()) + 1`. The stand-ins differ from them only on "
    "torch's symbolic numbers, but `type(x) is int` is false in those files meanwhile.",
    f"{_PYTHON}/Doc/library/functions.rst",
)
CUDNN = Patch(
    "`torch.backends.cudnn.enabled`",
    SETTING,
    "It is off during a trace. cuDNN's recurrent layers read the addresses of their weights, which fake tensors do "
    "not have.",
    f"{_TORCH}/backends/cudnn/__init__.py",
)
ONEDNN = Patch(
    "`torch.backends.mkldnn.enabled`",
    SETTING,
    "It is off during a trace. oneDNN's recurrent layers keep nothing for the backward pass when they are replayed "
    "without autograd.",
    f"{_TORCH}/backends/mkldnn/__init__.py",
)
DEFAULT_DTYPE = Patch(
    "torch's default dtype",
    SETTING,
    "It is float64 while a step is traced and compared again because rounding has left the first comparison in doubt.",
    f"{_TORCH}/__init__.py",
)
GARBAGE_COLLECTOR = Patch(
    "Python's garbage collector",
    SETTING,
    "It is off while a step is recorded. It calls Python functions at any time, which would pass for the step's. "
    "During the capture of a CUDA graph, it could destroy another.",
    f"{_PYTHON}/Doc/library/gc.rst",
)
COLLECTION_THRESHOLD = Patch(
    "The threshold of Python's garbage collector",
    SETTING,
    "It is raised while Inductor compiles, which would spend a sixth of its time searching for cycles.",
    f"{_PYTHON}/Doc/library/gc.rst",
)
HEAP = Patch(
    "glibc's `M_MMAP_THRESHOLD` and `M_TRIM_THRESHOLD`",
    SETTING,
    "They are lowered while a step is traced and compared, to save memory. glibc cannot restore them, so they "
    "then stay at 32 and 64 MiB, the most that it would choose itself. They are left alone if the environment tunes "
    "`malloc`.",
    "https://man7.org/linux/man-pages/man3/mallopt.3.html",
)
SYNC_DEBUG_MODE = Patch(
    "`torch.cuda.set_sync_debug_mode`",
    SETTING,
    "It warns during a warm-up, so that a waiting step is not captured.",
    f"{_TORCH}/cuda/__init__.py",
)
VMAP_WARNINGS = Patch(
    "The warnings of `torch.vmap` about operators that it runs in a loop",
    SETTING,
    "They are off while the counts of many steps are computed ahead, as no warning filter reaches them.",
    f"{_TORCH}/_functorch/vmap.py",
)
BYTECODE = Patch(
    "`sys.dont_write_bytecode`",
    SETTING,
    "It is set while an object is built from the config in a checkpoint, when an audit hook refuses every write. "
    "Python cannot remove that hook again, but it does nothing at other times.",
    f"{_PYTHON}/Doc/library/sys.rst",
)
PREDICTION_INDICES = Patch(
    "`_predict_step` and `_get_batch_indices` of a Trainer's prediction loop",
    ON_INSTANCE,
    "A `BasePredictionWriter` gets its indices from the padded batch, as there is no batch sampler. The first stays "
    "on the loop.",
    f"{_LIGHTNING}/loops/prediction_loop.py",
)
RESUMED_LOOP = Patch(
    "`on_run_start`, `_should_check_val_fx`, the restart flags and the progress counters of a Trainer's fit loop, and "
    "the module's `_current_fx_name`",
    ON_INSTANCE,
    "A resumed fit starts its epoch afresh and skips ahead, since Lightning's own way back skips or repeats work. The "
    "methods are replaced for one call.",
    f"{_LIGHTNING}/loops/training_epoch_loop.py",
)
SIGTERM = Patch(
    "`_broadcast_sigterm_tensor` of a Trainer's epoch loop, and `_sigterm_notifier_fn` of its signal connector",
    ON_INSTANCE,
    "Under the static strategy, several processes agree on SIGTERM a few times a second and through the host. "
    "Lightning would make each wait for its GPU in every step. Both stay on the Trainer.",
    f"{_LIGHTNING}/loops/training_epoch_loop.py",
)
LOGGED_TALLY = Patch(
    "`to` of Lightning's tally of a score",
    ON_INSTANCE,
    "`log` skips it when nothing moves.",
    f"{_LIGHTNING}/trainer/connectors/logger_connector/result.py",
)
METRIC_SYNC = Patch(
    "`dist_sync_fn` and `_TORCH_GREATER_EQUAL_2_1` of the module's metrics",
    ON_INSTANCE,
    "With several processes, one that had no entries must still take part in the gathering. Both stay on the metric.",
    _METRIC,
)
TENSOR_CLASSES = Patch(
    "`__class__` of a module's weights and of a step's tensors",
    ON_INSTANCE,
    "On torch 2.0, indexing reaches a function mode only for a subclass. In an IPU run, a subclass also fetches a "
    "weight from the device when the host reads it.",
    f"{_TORCH}/overrides.py",
)
