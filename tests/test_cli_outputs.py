"""Commands replace only their own earlier outputs, unless `--force` is given."""

import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

from orbigrad.cli.main import app, main
from orbigrad.cli.outputs import save_figure

STORED = Path(__file__).parent / "stored"
MODEL, TABLE = STORED / "model-1-regression.npz", STORED / "model-1-regression.csv"
# These two fail after the check of their outputs, so they train nothing.
FIT = "fit", TABLE, "--target", "absent"
ENTRAIN = "entrain", "--envelope-period", "-1"


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def is_protected(*arguments):
    result = run_command(*arguments)
    assert result.exit_code == 1
    return "--force" in result.stderr


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((*FIT, "--out", "notes"), "notes"),
        ((*FIT, "--plot", "notes.svg"), "notes.svg"),
        (("predict", MODEL, TABLE, "--out", "notes.csv"), "notes.csv"),
        (("entrain", "--csv", "notes.csv"), "notes.csv"),
        (("entrain",), "entrain.png"),
        (("demo", "poisson"), "poisson.png"),
        (("demo", "certificate", "--out", "."), "certificate.png"),
    ],
)
def test_unrelated_file_is_protected(arguments, name):
    Path(name).write_text("t,loss\n1,2\n")
    assert is_protected(*arguments)
    assert Path(name).read_text() == "t,loss\n1,2\n"


def test_only_a_model_is_replaced_by_a_model():
    assert not is_protected(*FIT, "--out", shutil.copy(MODEL, "model"))
    assert is_protected(*FIT, "--out", shutil.copy(STORED / "checkpoint-1-fixed.npz", "run"))
    np.savez("arrays.npz", x=np.ones(2))
    assert is_protected(*FIT, "--out", "arrays.npz")
    assert not is_protected(*FIT, "--out", "arrays.npz", "--force")
    assert is_protected("predict", MODEL, TABLE, "--out", "model")


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_only_the_same_figure_is_replaced(suffix):
    path, figure = Path(f"figure.{suffix}"), Figure()
    figure.savefig(path)
    assert is_protected(*FIT, "--plot", path)
    save_figure(figure, path, "poisson")
    assert is_protected(*FIT, "--plot", path)
    save_figure(figure, path, "fit")
    assert not is_protected(*FIT, "--plot", path)

    untagged = Figure((14, 4.4 * 3))  # as version 0.4.0 saved it, for three targets
    for panel, title in zip(
        untagged.subplots(2), ("Learning curve", "Held-out rows: y"), strict=True
    ):
        panel.set_title(title)
    untagged.savefig(path, dpi=110)
    assert not is_protected(*FIT, "--plot", path)


def test_entrain_recognizes_outputs_of_version_0_4():
    Figure((13, 7)).savefig("entrain.png", dpi=130)
    Path("path.csv").write_text("t,loss,v1,v2,w1_1\n0,1,1,1,1\n")
    assert not is_protected(*ENTRAIN, "--csv", "path.csv")
    Figure((16.9, 9.1)).savefig("entrain.png", dpi=100)
    assert is_protected(*ENTRAIN)


@pytest.mark.parametrize(("separator", "extra_name"), [(",", "id"), (";", "a\nb"), ("\t", 'a"b')])
def test_predictions_replace_predictions_and_keep_the_mode(separator, extra_name):
    table = pd.read_csv(TABLE).iloc[:, :3].assign(**{extra_name: 1})
    table.to_csv("table.csv", sep=separator, index=False)
    (path := Path("out.csv")).touch(0o600)  # an empty file, as from mktemp, holds nothing to lose
    for source in ("table.csv", TABLE, "table.csv"):
        assert run_command("predict", MODEL, source, "--out", path).exit_code == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "predicted_y" in pd.read_csv(path, sep=separator)


def test_force_replaces_neither_an_input_nor_a_read_only_file():
    table, notes = shutil.copy(TABLE, "table.csv"), Path("notes")
    notes.write_text("notes")
    predict = "predict", MODEL, table, "--force", "--out"
    assert "would overwrite" in run_command(*predict, table).stderr
    notes.chmod(0o444)
    assert "read-only" in run_command(*predict, notes).stderr
    notes.chmod(0o644)
    assert run_command(*predict, notes).exit_code == 0
    assert "predicted_y" in notes.read_text()


def test_predictions_go_to_the_standard_output_descriptor(capfd):
    assert run_command("predict", MODEL, TABLE, "--out", "/dev/fd/1").exit_code == 0
    assert "predicted_y_new" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("environment", "expected_size"),
    [
        ({}, "1000000000"),
        ({"JAX_COMPILATION_CACHE_DIR": "cache"}, None),
        ({"JAX_COMPILATION_CACHE_DIR": "cache", "JAX_COMPILATION_CACHE_MAX_SIZE": "5"}, "5"),
    ],
)
def test_only_the_default_compilation_cache_is_capped(monkeypatch, environment, expected_size):
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(sys, "argv", ["orbigrad", "--version"])
    with pytest.raises(SystemExit):
        main()
    assert os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE") == expected_size
