"""Rewrites of a step's forward graph that keep its results and gradients, and know nothing of devices.

A pass is a function that edits a ``GraphModule``. A runtime lists its passes in ``TraceSettings``, with
``remove_writes`` first, and the backward pass is built from what they leave.
"""
