"""Molecules from a column of SMILES."""

import re
import sys
from typing import Callable, Dict, List, Optional

import numpy as np
import torch
from lightning_utilities.core.rank_zero import rank_zero_only
from torch_geometric.data import Data
from torch_geometric.utils import from_smiles

from padlight.datasets.reading import read_sheet
from padlight.datasets.table import TableDataset
from padlight.utils.progress import progress_bar

# Of many sizes, for running a model where its training data is not at hand.
EXAMPLES = (
    *("CCO", "c1ccccc1", "CC(=O)Oc1ccccc1C(=O)O", "C[C@H](N)C(=O)O", "C/C=C/C#N", "Cn1cnc2c1c(=O)n(C)c(=O)n2C", "C"),
    *("CC(=O)[O-].[Na+]", "FC(F)(F)c1ccc(Cl)cc1", "CC(C)Cc1ccc(cc1)C(C)C(=O)O", "NS(=O)(=O)c1ccsc1", "C1CCNCC1"),
)
# RDKit would take what follows a space for a name, and drop some other characters. Bars hold a CXSMILES extension.
_WHOLE = re.compile(r"[!-~]+( \|[ -~]*\|)?")


class MoleculeCSV(TableDataset):
    """A molecule for each row of a CSV file. It needs the ``molecules`` extra.

    A graph has the ``x``, ``edge_index``, ``edge_attr`` and ``smiles`` of PyG's ``from_smiles``. Its ``y`` has the
    shape ``[1, targets]``, with a class given by its place, and NaN for a blank cell.

    Args:
        path: The file.
        targets: The columns to predict. One that has only 0 and 1, or only text, holds classes.
        smiles: The column of SMILES, in any letter case.
        classes: The classes of some targets, where they are not to be guessed. An empty list stands for numbers.
        skip_invalid: Whether a row with a bad SMILES or label is reported and left out, instead of raising an error.
        transform: Applied to each graph when it is read.

    Examples:
        >>> from pathlib import Path
        >>> from padlight.datasets import MoleculeCSV
        >>> _ = Path("train.csv").write_text("SMILES;logS;odour\\nCCO;1,5;sweet\\nCCS;;foul\\n")
        >>> dataset = MoleculeCSV("train.csv", ["logS", "odour"])
        >>> dataset.y.tolist(), dataset.classes
        ([[1.5, 1.0], [nan, 0.0]], {'logS': [], 'odour': ['foul', 'sweet']})
    """

    def __init__(
        self,
        path: str,
        targets: Optional[List[str]] = None,
        smiles: str = "smiles",
        classes: Optional[Dict[str, List[str]]] = None,
        skip_invalid: bool = False,
        transform: Optional[Callable] = None,
    ) -> None:
        super().__init__(None, transform)
        try:
            import rdkit  # noqa: F401
        except ImportError as error:
            raise ImportError("MoleculeCSV needs RDKit. Install padlight with its 'molecules' extra.") from error
        self.sheet = read_sheet(path, [smiles, "smiles"], "smiles")
        # A file to predict need not name its column as the training file did.
        self.key = smiles if targets or self.sheet.has(smiles) else "smiles"
        problems = self._read_labels(targets, classes)
        remedy = "Correct such rows, or pass skip_invalid=true to leave them out. A missing label is a blank cell."
        self.sheet.refuse({} if skip_invalid else problems, f"{remedy} List a target's classes in classes.")
        labels, texts, graphs = (
            torch.tensor(self.labels, dtype=torch.get_default_dtype()),
            self.sheet.text(self.key),
            {},
        )
        for row, text in enumerate(_shown("Featurising", texts)):
            graph = _graph(text)
            if graph is None:
                problems[row] = f"{text!r} is not a SMILES that RDKit and PyG's from_smiles accept"
            elif row not in problems:
                graphs[row] = graph.update({"y": labels[row : row + 1]}) if targets else graph
        self.sheet.refuse({} if skip_invalid else problems, remedy)
        self.sheet.refuse({} if graphs else problems, "No row is left.")
        if problems:  # A warning could be filtered out, or shown only once.
            report = f"{self.sheet.describe(problems)}\nSkipped {len(problems):,} of {len(texts):,} rows."
            rank_zero_only(print)(report, file=sys.stderr)
        self._rows = np.array(list(graphs))
        self.data, self.slices = self.collate(list(graphs.values()))

    @property
    def rows(self) -> np.ndarray:
        return self._rows[np.asarray(self.indices(), dtype=int)]

    def column(self, name: str) -> List[str]:
        """Each graph's text in a column. Unless the file has one, ``"scaffold"`` gives its Bemis-Murcko scaffold."""
        if name != "scaffold" or self.sheet.has(name):
            return self.sheet.filled(name, self.rows.tolist())
        from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

        return [MurckoScaffoldSmiles(smiles) for smiles in _shown("Finding scaffolds", self.column(self.key))]


def _graph(smiles: str) -> Optional[Data]:
    try:
        graph = from_smiles(smiles if _WHOLE.fullmatch(smiles) else "")
    except ValueError:  # An atom or a bond is outside PyG's tables.
        return None
    return graph if graph.num_nodes else None


def _shown(label: str, texts: List[str]) -> List[str]:
    is_first = getattr(rank_zero_only, "rank", 0) == 0
    return progress_bar(label, len(texts), is_first, iterable=texts, unit=" molecules")
