"""The rules, in one file for each family of functions. Importing a file registers its own."""

from padlight.lowering.rules import (  # noqa: F401
    attention,
    autograd,
    conversions,
    draws,
    factories,
    gathers,
    indexing,
    joins,
    losses,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    rowwise,
    scatters,
    selections,
    slices,
    sorting,
    views,
)
