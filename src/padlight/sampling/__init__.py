"""Batches of one large graph: seeds, their sampled neighbourhoods, and a budget that holds them."""
