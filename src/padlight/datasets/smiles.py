"""The features of PyG's ``from_smiles`` for many molecules at once, with no tensor or ``Data`` for each."""

import functools
import itertools
import marshal
import multiprocessing
import re
import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from rdkit import Chem, rdBase
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils.smiles import e_map, x_map

# RDKit would take what follows a space for a name, and drop some other characters. Bars hold a CXSMILES extension.
_WHOLE = re.compile(r"[!-~]+( \|[ -~]*\|)?")
STEREO, _ATOM_MAP = re.compile(r"[@/\\|]"), re.compile(r":\d+]")
_OF_ATOMS = (
    *(Chem.Atom.GetAtomicNum, Chem.Atom.GetChiralTag, Chem.Atom.GetTotalDegree, Chem.Atom.GetFormalCharge),
    *(Chem.Atom.GetTotalNumHs, Chem.Atom.GetNumRadicalElectrons, Chem.Atom.GetHybridization),
    *(Chem.Atom.GetIsAromatic, Chem.Atom.IsInRing),
)
_OF_BONDS = (Chem.Bond.GetBondType, Chem.Bond.GetStereo, Chem.Bond.GetIsConjugated)
_CHUNK = 500  # Molecules. A process pays off from about two of these on.


class Molecule(NamedTuple):
    """The features of one molecule as bytes, which are quick to join and to send between processes.

    Attributes:
        atoms: A byte for each column of ``x`` and each atom, column by column.
        bonds: Likewise for ``edge_attr`` and each bond.
        ends: The first atom of each bond, and then the second of each, as int32.
        canonical: RDKit's spelling, without atom maps. It takes time, so it may be empty unless ``names`` is set.
    """

    atoms: bytes
    bonds: bytes
    ends: bytes
    canonical: str


Reader = Callable[[str], Optional[Molecule]]


class _Places(dict):
    """The place in one of PyG's tables for each value that RDKit returns. One that it lacks raises ``ValueError``."""

    def __init__(self, choices: list) -> None:
        self.choices = choices

    def __missing__(self, value: object) -> int:
        self[value] = self.choices.index(str(value) if isinstance(self.choices[0], str) else value)
        return self[value]


_ATOM_COLUMNS = [(get, _Places(choices).__getitem__) for get, choices in zip(_OF_ATOMS, x_map.values())]
_BOND_COLUMNS = [(get, _Places(choices).__getitem__) for get, choices in zip(_OF_BONDS, e_map.values())]


def molecules_of(texts: Sequence[str], respells: bool, names: bool) -> Iterator[Optional[Molecule]]:
    """Featurise each SMILES, or yield None for a bad one. With ``respells``, its spelling has no effect on that."""
    read = functools.partial(_molecule, respells=respells, names=names)
    workers = min(torch.get_num_threads(), len(texts) // _CHUNK)
    with rdBase.BlockLogs():
        # RDKit holds the interpreter's lock, and a process that is not forked would take seconds to import torch.
        if workers < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
            yield from map(read, texts)
        else:
            yield from _in_processes(read, texts, workers)


def _in_processes(read: Reader, texts: Sequence[str], workers: int) -> Iterator[Optional[Molecule]]:
    """Read ``texts`` in forked processes. A pool would unpickle, which a dataset named by a checkpoint may not do."""
    context, starts = multiprocessing.get_context("fork"), range(0, len(texts), _CHUNK)

    def send(number: int, pipe: Connection) -> None:
        for start in starts[number::workers]:
            pipe.send_bytes(marshal.dumps([each and tuple(each) for each in map(read, texts[start : start + _CHUNK])]))

    with ExitStack() as stack:
        pipes = []
        for number in range(workers):
            receiver, sender = context.Pipe(duplex=False)
            pipes.append(stack.enter_context(receiver))
            with sender:
                process = context.Process(target=send, args=(number, sender), daemon=True)
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        for _, pipe in zip(starts, itertools.cycle(pipes)):
            yield from (each and Molecule(*each) for each in marshal.loads(pipe.recv_bytes()))


def _canonical(molecule: Chem.Mol) -> str:
    canonical = Chem.MolToSmiles(molecule)
    if not _ATOM_MAP.search(canonical):
        return canonical
    bare = Chem.Mol(molecule)
    for atom in bare.GetAtoms():
        atom.SetAtomMapNum(0)
    return Chem.CanonSmiles(Chem.MolToSmiles(bare))


def _molecule(text: str, respells: bool, names: bool) -> Optional[Molecule]:
    molecule = Chem.MolFromSmiles(text) if _WHOLE.fullmatch(text) else None
    if molecule is None or not molecule.GetNumAtoms():
        return None
    is_respelled = respells and STEREO.search(text)  # A chiral tag refers to the order of the written neighbours.
    canonical = _canonical(molecule) if names or is_respelled else ""
    if is_respelled:
        molecule = Chem.MolFromSmiles(canonical) or molecule
    atoms = list(map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())))
    bonds = list(map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())))
    ends = np.array([*map(Chem.Bond.GetBeginAtomIdx, bonds), *map(Chem.Bond.GetEndAtomIdx, bonds)], np.int32)
    try:
        return Molecule(_columns(atoms, _ATOM_COLUMNS), _columns(bonds, _BOND_COLUMNS), ends.tobytes(), canonical)
    except ValueError:  # An atom or a bond is outside PyG's tables.
        return None


def _columns(parts: list, columns: List[Tuple[Callable, Callable]]) -> bytes:
    return b"".join([bytes(map(place, map(get, parts))) for get, place in columns])


def collated(molecules: Sequence[Molecule]) -> Tuple[Data, Dict[str, Tensor]]:
    """What ``InMemoryDataset.collate`` would return for their graphs."""
    x, atoms = _joined([each.atoms for each in molecules], np.uint8, len(x_map))
    attributes, bonds = _joined([each.bonds for each in molecules], np.uint8, len(e_map))
    ends, _ = _joined([each.ends for each in molecules], np.int32, 2)
    ends = torch.cat([ends, ends.flip(1)])
    start = atoms[:-1].repeat_interleave(bonds.diff()).repeat(2)
    order = ((ends[:, 0] + start) * (int(atoms.diff().max()) + 1) + ends[:, 1]).argsort()
    graph = Data(x=x, edge_index=ends[order].t().contiguous(), edge_attr=attributes.repeat(2, 1)[order])
    return graph, {"x": atoms, "edge_index": 2 * bonds, "edge_attr": 2 * bonds}


def _joined(parts: List[bytes], dtype: type, width: int) -> Tuple[Tensor, Tensor]:
    """The rows of all molecules, and where those of each start."""
    blocks: List[np.ndarray] = [np.frombuffer(part, dtype).reshape(width, -1) for part in parts]
    rows = torch.from_numpy(np.concatenate(blocks, 1).T.astype(np.int64, order="C"))
    return rows, torch.tensor([0, *(block.shape[1] for block in blocks)]).cumsum(0)
