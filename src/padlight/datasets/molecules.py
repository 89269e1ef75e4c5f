"""Molecules from a column of SMILES."""

import sys
from functools import cached_property
from typing import Callable, Dict, Iterable, List, Optional, TypeVar

import numpy as np
import torch
from lightning_utilities.core.rank_zero import rank_zero_only
from torch import Tensor

from padlight.datasets.reading import read_sheet
from padlight.datasets.table import VERSION, TableDataset, hashes_of
from padlight.utils.progress import progress_bar

Item = TypeVar("Item")
# Of many sizes, for running a model where its training data is not at hand.
EXAMPLES = (
    *("CCO", "c1ccccc1", "CC(=O)Oc1ccccc1C(=O)O", "C[C@H](N)C(=O)O", "C/C=C/C#N", "Cn1cnc2c1c(=O)n(C)c(=O)n2C", "C"),
    *("CC(=O)[O-].[Na+]", "FC(F)(F)c1ccc(Cl)cc1", "CC(C)Cc1ccc(cc1)C(C)C(=O)O", "NS(=O)(=O)c1ccsc1", "C1CCNCC1"),
)


class MoleculeCSV(TableDataset):
    """A molecule for each row of a CSV file. It needs the ``molecules`` extra.

    A graph has the ``x``, ``edge_index``, ``edge_attr`` and ``smiles`` of PyG's ``from_smiles``, where a molecule
    with stereo marks is first given RDKit's canonical spelling. Its ``y`` has the shape ``[1, targets]``, with a class
    given by its place, and NaN for a missing label.

    Args:
        path: The file.
        targets: The columns to predict. One that has only 0 and 1, or only text, holds classes.
        smiles: The column of SMILES, in any letter case.
        classes: The classes of some targets, where they are not to be guessed. An empty list stands for numbers.
        skip_invalid: Whether a row with a bad SMILES or label is reported and left out, instead of raising an error.
        transform: Applied to each graph when it is read.
        version: 1 reads and splits the file as padlight 0.2 did, for a model of that release. The command sets it.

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
        version: int = VERSION,
    ) -> None:
        super().__init__(None, transform)
        try:
            from padlight.datasets.smiles import STEREO, collated, molecules_of
        except ImportError as error:
            raise ImportError("MoleculeCSV needs RDKit. Install padlight with its 'molecules' extra.") from error
        self.version = version
        self.sheet = read_sheet(path, [smiles, "smiles"], "smiles")
        # A file to predict need not name its column as the training file did.
        self.key = smiles if targets or self.sheet.has(smiles) else "smiles"
        problems = self._read_labels(targets, classes)
        remedy = "Correct such rows, or pass skip_invalid=true to leave them out. A missing label is a blank cell."
        self.sheet.refuse({} if skip_invalid else problems, f"{remedy} List a target's classes in classes.")
        texts, molecules = self.sheet.text(self.key), {}
        self.depends_on_version = any(map(STEREO.search, texts))
        found = list(_shown("Featurising", molecules_of(texts, version > 1, names=bool(targets)), len(texts)))
        for row, molecule in enumerate(found):
            if molecule is None and texts[row].replace("->", "").count(">") == 2:
                problems[row] = f"{texts[row]!r} is a reaction, and padlight takes only molecules"
            elif molecule is None:
                problems[row] = f"{texts[row]!r} is not a SMILES that RDKit and PyG's from_smiles accept"
            elif row not in problems:
                molecules[row] = molecule
        self.sheet.refuse({} if skip_invalid else problems, remedy)
        self.sheet.refuse({} if molecules else problems, "No row is left.")
        if problems:  # A warning could be filtered out, or shown only once.
            report = f"{self.sheet.describe(problems)}\nSkipped {len(problems):,} of {len(texts):,} rows."
            rank_zero_only(print)(report, file=sys.stderr)
        self._rows = np.array(list(molecules))
        if targets:
            self.identities = hashes_of(each.canonical if each else "" for each in found)
        graphs, slices = collated(list(molecules.values()))
        graphs.smiles = [texts[row] for row in molecules]
        if targets:
            graphs.y = torch.tensor(self.labels[self._rows], dtype=torch.get_default_dtype())
        each = {key: torch.arange(len(molecules) + 1) for key in ("smiles", "y") if key in graphs}
        self.data, self.slices = graphs, {**slices, **each} if len(molecules) > 1 else None
        if len(molecules) == 1:  # PyG then takes all that is stored for the graph.
            graphs.smiles = graphs.smiles[0]

    @cached_property
    def identities(self) -> np.ndarray:  # type: ignore[override]
        """A hash of each row's molecule. Without targets it is computed on demand, since predicting needs none."""
        from padlight.datasets.smiles import molecules_of

        return hashes_of(
            each.canonical if each else "" for each in molecules_of(self.sheet.text(self.key), False, True)
        )

    @property
    def rows(self) -> np.ndarray:
        return self._rows[np.asarray(self.indices(), dtype=int)]

    def column(self, name: str) -> List[str]:
        """Each graph's text in a column. Unless the file has one, ``"scaffold"`` gives its Bemis-Murcko scaffold."""
        if name != "scaffold" or self.sheet.has(name):
            return super().column(name)
        from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

        return list(_shown("Finding scaffolds", map(MurckoScaffoldSmiles, self.column(self.key)), len(self)))

    def class_ids(self) -> Tensor:
        """A class for each graph, as ``ImbalancedSampler`` needs. Of several targets, the rarest class counts."""
        if not any(self.classes.values()):
            raise ValueError(
                f"The targets {list(self.classes)} of {self.sheet.path} hold no classes to balance. List a target's "
                "classes in classes, or leave the sampler out."
            )
        return torch.from_numpy(self.strata(self.rows))


def _shown(label: str, items: Iterable[Item], count: int) -> Iterable[Item]:
    is_first = getattr(rank_zero_only, "rank", 0) == 0
    return progress_bar(label, count, is_first, iterable=items, unit=" molecules")
