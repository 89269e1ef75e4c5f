"""Private interfaces of torch, Inductor, PyG and torchmetrics, in one file each, and all patches of other libraries.

Those of Lightning are in ``padlight.training.lightning_private``, as the lower layers do not import Lightning.
"""

# ruff: noqa: F401
from padlight.compat.inductor import (
    build_library,
    cache_folder,
    compile_with_inductor,
    compiler_settings,
    inductor_options,
    load_library,
    onednn_linear,
    processor,
)
from padlight.compat.pyg import (
    as_single_graph,
    become,
    cached_graphs_of,
    collated_storage_of,
    copy_graph_boundaries,
    empty_batch,
    fields_dict_of,
    set_graph_boundaries,
    set_num_graphs,
    stored_num_graphs,
    view_settings_of,
)
from padlight.compat.torch import (
    APPLIES_IN_PYTHON,
    BATCH_NORM,
    HAS_EARLY_SYMBOLS,
    HAS_HALF_ON_CPU,
    OWNER_OF_APPLY,
    SCRATCH_ATTRIBUTES,
    OperatorMode,
    add_all,
    autocast_dtypes,
    call_as_plain_tensors,
    check_input_of_batch_norm,
    children_of,
    conditions_on,
    copy_all,
    custom_function_of,
    drop_cublas_workspaces,
    foreign_name,
    has_gradient_hooks,
    has_setup_context,
    has_step_hooks,
    has_views,
    indexing_seen_by_modes,
    named_arguments,
    needs_values,
    results_written,
    show_indexing_to_modes,
    spellings_of,
    stock_apply,
    tensor_slots,
    tensor_without_storage,
    total_version,
    trace_with_fake_tensors,
    version_of,
    writes_in_place,
    written_arguments,
)
from padlight.compat.torchmetrics import forget_step_value, load_metric_state, sync_empty_lists
