"""Datasets from CSV files, and a small real one that needs no download."""

from padlight.datasets.chembl import ChEMBLActivity
from padlight.datasets.graph import GraphCSV
from padlight.datasets.molecules import MoleculeCSV

__all__ = ["ChEMBLActivity", "GraphCSV", "MoleculeCSV"]
