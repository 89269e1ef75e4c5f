"""The ``padlight`` command."""

from typing import List, Optional

from lightning.pytorch.cli import LightningCLI

from padlight import GraphTask, PaddedDataModule


def main(args: Optional[List[str]] = None) -> None:
    """Train, validate, test or run a PyG model from a YAML config."""
    LightningCLI(
        GraphTask,
        PaddedDataModule,
        args=args,
        auto_configure_optimizers=False,
        save_config_kwargs={"overwrite": True},
        parser_kwargs={"prog": "padlight"},
    )
