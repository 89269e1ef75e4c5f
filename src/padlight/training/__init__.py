"""The Lightning layer: datamodule, mixin, strategies and accelerator."""
