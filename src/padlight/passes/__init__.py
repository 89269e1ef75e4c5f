"""Rewrites of a step's forward graph that keep its results and gradients, and know nothing of devices.

A pass is a function that edits a ``GraphModule``. A runtime lists its passes in ``TraceSettings``, with
``remove_writes`` before all others that edit, and the backward pass is built from what they leave. A pass that raises
``TraceError`` declines the step.

An input's ``meta`` says whether it ``is_state`` of the module, and whether it ``is_trained``. The graph's ``meta`` has:

- ``examples``, the inputs of one replay, and ``samples``, the number of its graphs or seeds;
- ``cut``, the positions of the outputs of which the host reads only the rows that their mask keeps;
- ``sized``, the capacities that a rule has learned, with the margin that they need.

A pass that saves work sets ``is_faster`` there. It may give the output node a keyword ``needs``: pairs of a count,
and the capacity that it must not exceed.
"""
