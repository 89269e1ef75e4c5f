"""Each part of the optimiser, and how to switch it off, so that a race shows what it gains."""

from contextlib import nullcontext
from unittest import mock


def nothing(*args):
    return None


REWRITES = "runtimes.rewrites"
SWITCHES = {
    "trimming": ("runtimes.optimising.trim_rows", nothing),
    "products": ("runtimes.optimising.move_products", nothing),
    "attention": ("lowering.replacements.attention._pairs", nothing),
    "hoisting": ("runtimes.replay._mark_fixed_inputs", nothing),
    "draws": ("runtimes.compile.hash_draws", nothing),
    "searches": ("runtimes.compile.rewrite_searches", nothing),
    "casts": ("runtimes.compile.multiply_by_casts", nothing),
    "index-loops": ("compat.inductor._with_scalar_index_loops", nullcontext),
    "segments": (f"{REWRITES}.indexing.sum_by_segments", nothing),
    "extremes": (f"{REWRITES}.indexing._find_extremes_in_one_pass", nothing),
    "stored-operands": ("runtimes.compile.store_broadcast_operands", nothing),
    "sigmoids": ("runtimes.compile.share_sigmoids", nothing),
    "product-forms": ("runtimes.compile.rewrite_products", nothing),
    "onednn": (f"{REWRITES}.products.prefers_onednn", nothing),
    "spare-slots": ("runtimes.compile.skip_spare_slots", nothing),
    "spare-masks": ("runtimes.replay.drop_spare_masks", nothing),
    "heap": ("compat.returning_large_blocks", nullcontext),
    "kept-samples": ("sampling.steps.room_for_steps", lambda sampler: 0),
}


def switch_off(part):
    target, replacement = SWITCHES[part]
    mock.patch(f"padlight.{target}", replacement).start()
