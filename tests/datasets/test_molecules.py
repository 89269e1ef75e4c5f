"""A file gives the clean file's graphs, or a message with the cause and its line."""

import bz2
import doctest
import gzip
import inspect
import lzma
import re
from pathlib import Path

import pytest
import torch
from torch_geometric.utils import from_smiles

from padlight.datasets import GraphCSV, MoleculeCSV
from padlight.datasets.molecules import EXAMPLES

Chem = pytest.importorskip("rdkit.Chem")

CLEAN = "id,smiles,log S,kind\n007,CCO,-1.5,b\n8,c1ccccc1,,a\n9,C,2.25,\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN.encode(),
    "semicolons and decimal commas": EUROPEAN.encode(),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t").encode(),
    "quoted decimal commas": CLEAN.replace("-1.5", '"-1,5"').replace("2.25", '"2,25"').encode(),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n\n,,,\n  \n")).encode(),
    "spaces and capitals": CLEAN.replace(",", " , ").replace("smiles", "SMILES").encode(),
    "a wrapped name": b'id,"log\nS",smiles,kind\n007,-1.5,CCO,b\n8,,c1ccccc1,a\n9,2.25,C,\n',
    "a title": ('SMILES, 5" plates\n\n' + CLEAN).encode(),
    "a title in a cell": ("Assay 5, May;;;\n" + EUROPEAN).encode(),
}


def read(text, targets=("log S", "kind"), **options):
    Path("in.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return MoleculeCSV("in.csv", list(targets), **options)


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_gives_pygs_graphs(way):
    dataset = read(SAVED[way])
    for graph, smiles in zip(dataset, ["CCO", "c1ccccc1", "C"]):
        assert all(graph[key].equal(from_smiles(smiles)[key]) for key in ("x", "edge_index", "edge_attr"))
    expected = torch.tensor([[-1.5, 1], [torch.nan, 0], [2.25, torch.nan]])
    torch.testing.assert_close(dataset.y, expected, equal_nan=True)
    assert dataset.classes == {"log S": [], "kind": ["a", "b"]} and dataset[[2, 0]].column("id") == ["9", "007"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("c1ccccc1", "c1ccc", "line 6: 'c1ccc' is not a SMILES"),
        ("c1ccccc1", "CC O", "line 6: 'CC O' is not a SMILES"),
        ("c1ccccc1", "[Fe+9]", "line 6: '[Fe+9]' is not a SMILES"),
        ("c1ccccc1", "", "line 6: '' is not a SMILES"),
        ("2.25", ">2", "line 7: log S is '>2', which is no number"),
        ("2.25", "<2", "does not train on bounded labels"),
        ("c1ccccc1", "CC=C>>CCC", "line 6: 'CC=C>>CCC' is a reaction"),
        ("2.25,", "2.25", "line 7: the row ends after 3 of the header's 4 cells"),
        ("2.25,\n", '2.25,"a', "line 7: a quotation mark is not closed"),
        ("2.25", "inf", "line 7: log S is 'inf'"),
        ("2.25", "1e99", "line 7: log S is '1e99'"),
        ("2.25", '"2,250"', "line 7: log S is '2,250', whose comma"),
        ("2.25", "2,25", "line 7: there are 5 cells, but the header has 4"),
        ("2.25", '"2.25', "line 7: a quotation mark is not closed"),
        (",a\n", ",N/A\n", "line 6: kind is 'N/A', which is none of the classes"),
        (",a\n", ",#DIV/0!\n", "line 6: kind is '#DIV/0!', which is none of the classes"),
        (",a\n", ",a,\n", "If each row ends in ',', end the header in one too"),
        ("a\n9,C,2.25,", '"a\n9,C,2.25,5" b', "line 6: a quotation mark is not closed"),
        ("a\n9,C,2.25,", '"\n9,C,2.25,"', "line 6: a quotation mark stands alone"),
        ("9,", "id,smiles,log S,kind,note\n9,", "lines 2 and 7: both look like the header"),
        (",a\n", ",B\n", "differ only in letter case"),
        ("smiles", "structure", "no header with a column 'smiles'"),
        ("log S", "logP", "no column 'log S'. Its columns are ['id', 'smiles', 'logP', 'kind']"),
        ("id,", "kind,", "2 columns named 'kind'"),
        ("9,", "\xe9,", "not UTF-8 text, from line 7 on"),
        ("9,", "\0,", "is not text"),
    ],
)
def test_a_fault_is_named_with_its_line(old, new, message):
    text = "Title\n" + CLEAN.replace("007", '\n"two\nlines"')
    with pytest.raises(ValueError, match=re.escape(message)):
        read(text.replace(old, new).encode("latin-1"))


def test_commas_that_could_separate_thousands_are_not_guessed():
    with pytest.raises(ValueError, match="line 2: w is '1,250'"):
        read("smiles\tw\nC\t1,250\nCC\t980\n", ["w"])


@pytest.mark.parametrize(("weight", "other"), [("1.250", "0,5"), ("1,250", "0.5")])
def test_a_mark_that_another_column_contradicts_is_not_guessed(weight, other):
    with pytest.raises(ValueError, match=f"line 2: w is '{weight}', whose .* may separate thousands"):
        read(f"smiles;w;v\nC;{weight};{other}\nCC;980;1\n", ["w"])
    assert read(f"smiles;w;v\nC;{weight};0{weight[1]}5\n", ["w"]).y.item() == 1.25


def test_skipped_rows_are_reported(capsys):
    dataset = read(CLEAN.replace("CCO", "C(").replace("2.25", "high"), skip_invalid=True)
    assert [graph.smiles for graph in dataset] == ["c1ccccc1"]
    assert re.findall(r"line (\d)", capsys.readouterr().err) == ["2", "4"]


def test_classes_and_the_column_of_smiles_can_be_told():
    text = "mol,flag,grade\nC,1,3\nCC,0,1\n"
    assert read(text, ["flag", "grade"], smiles="mol").classes == {"flag": ["0", "1"], "grade": []}
    told = read(text, ["flag", "grade"], smiles="mol", classes={"flag": [], "grade": ["3", "2", "1"]})
    assert told.classes["flag"] == [] and told.y.tolist() == [[1, 0], [0, 2]]


def test_the_size_limit_and_progress(monkeypatch, capsys):
    monkeypatch.setattr("padlight.utils.progress.DELAY", 0)
    read(CLEAN)
    assert "Featurising" in capsys.readouterr().err
    monkeypatch.setattr("padlight.datasets.reading.MOST_BYTES", 10)
    with pytest.raises(ValueError, match="the limit is 10"):
        read(CLEAN)


@pytest.mark.parametrize("kind", [MoleculeCSV, GraphCSV])
def test_the_example_runs(kind):
    example = doctest.DocTestParser().get_doctest(inspect.cleandoc(kind.__doc__), {}, kind.__name__, None, 0)
    assert example.examples and not doctest.DocTestRunner().run(example).failed


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_compressed_file_is_read_within_the_limit(module, monkeypatch):
    name = "in.csv" + {gzip: ".gz", bz2: ".bz2", lzma: ".XZ"}[module]
    packed = module.compress((CLEAN + "\n" * 1000).encode())
    Path(name).write_bytes(packed)
    assert MoleculeCSV(name, ["log S"]).y[[0, 2], 0].tolist() == [-1.5, 2.25]
    monkeypatch.setattr("padlight.datasets.reading.MOST_BYTES", 500)
    with pytest.raises(ValueError, match="unpacks to more than the limit of 500"):
        MoleculeCSV(name)
    for broken in (packed[:30], CLEAN.encode()):
        Path(name).write_bytes(broken)
        with pytest.raises(ValueError, match="cannot be read as a"):
            MoleculeCSV(name)


def assert_graphs_are_pygs(dataset, texts):
    assert len(dataset) == len(texts)
    for graph, text in zip(dataset, texts):
        expected = from_smiles(Chem.CanonSmiles(text) if re.search(r"[@/\\]", text) else text)
        assert all(graph[key].equal(expected[key]) for key in ("x", "edge_index", "edge_attr")), text
        assert graph.smiles == text


@pytest.mark.parametrize("threads", [1, 2])
def test_the_features_are_pygs_in_one_process_and_in_several(threads, monkeypatch):
    monkeypatch.setattr("padlight.datasets.smiles._CHUNK", 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    texts = [*EXAMPLES, "[CH3]", "[2H]O[H]", "N->[Fe]"]
    assert_graphs_are_pygs(read("\n".join(["smiles", *texts[:5], "C(", *texts[5:]]), (), skip_invalid=True), texts)


@pytest.mark.slow
def test_the_features_of_a_public_file_are_pygs(public_data):
    dataset = MoleculeCSV(f"{public_data('tox21')}/tox21/raw/tox21.csv", skip_invalid=True)
    assert_graphs_are_pygs(dataset, dataset.column("smiles"))


@pytest.mark.parametrize(
    "smiles", ["C[C@H](N)C(=O)O", "C[C@H]1CC[C@@H](O)CC1", "F/C=C/[C@@H](Cl)c1ccccc1", "OC[C@H]1OC(O)[C@H](O)[C@H]1O"]
)
def test_all_spellings_of_a_molecule_give_one_graph_and_an_isomer_another(smiles):
    mapped = Chem.MolFromSmiles(smiles)
    for atom in mapped.GetAtoms():
        atom.SetAtomMapNum(50 - atom.GetIdx())
    texts = [*Chem.MolToRandomSmilesVect(Chem.MolFromSmiles(smiles), 10, randomSeed=1), Chem.MolToSmiles(mapped)]
    dataset = read("\n".join(["smiles", smiles.replace("@H", "@@H", 1).replace("@@@", "@"), *texts]), ())
    isomer, first, *others = dataset
    assert all(first[key].equal(other[key]) for other in others for key in ("x", "edge_index", "edge_attr"))
    assert not isomer.x.equal(first.x) and len(set(dataset.identities)) == 2


def test_the_first_version_keeps_each_spelling():
    graph = read("smiles,a,b\nN[C@@H](C)C(=O)O,2,\n", ["a"], version=1)[0]
    assert graph.x.equal(from_smiles("N[C@@H](C)C(=O)O").x) and graph.y.item() == 2
