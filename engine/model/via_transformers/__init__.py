"""The transformers route: its modelling code, run over our attention, cache and kernels."""
