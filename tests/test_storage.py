import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import orbigrad as og


def create_tree():
    arrays = [jnp.arange(3.0) / 7, np.float32(0.1), np.eye(2, dtype=int), jnp.array([1 + 2j])]
    return {
        "arrays": arrays,
        "half": (jnp.array([0.1], jnp.bfloat16), None, ()),
        "key": jax.random.key(3),
        "scalars": {1: 0.1, 2: 2**70, 3: True, 4: "ü", 5: 1j, 6: np.inf},
    }


def test_tree_keeps_its_structure_values_and_types(tmp_path):
    og.save_params(tmp_path / "params", create_tree())
    assert eqx.tree_equal(og.load_params(tmp_path / "params"), create_tree(), typematch=True)
    with np.load(tmp_path / "params", allow_pickle=False) as file:
        assert all(file[name].dtype != object for name in file)


def test_file_of_version_1_opens(tmp_path):
    path = shutil.copy(Path(__file__).parent / "stored" / "params-1.npz", tmp_path)
    assert eqx.tree_equal(og.load_params(path), create_tree(), typematch=True)


def test_float64_is_not_rounded_without_x64(tmp_path):
    og.save_params(tmp_path / "params", jnp.array([0.1]))
    with jax.enable_x64(False):
        assert og.load_params(tmp_path / "params").tolist() == [0.1]


def test_module_needs_a_template_of_its_shapes(tmp_path):
    path = tmp_path / "model.npz"
    model, like, wider = (
        eqx.nn.MLP(2, 1, width, 1, key=jax.random.key(seed)) for seed, width in enumerate([3, 3, 4])
    )
    og.save_params(path, {"model": model})
    assert eqx.tree_equal(og.load_params(path, {"model": like}), {"model": model})
    with pytest.raises(ValueError, match=r"holds a MLP.*like="):
        og.load_params(path)
    with pytest.raises(ValueError, match=r"weight of shape \(3, 2\) where like has .*\(4, 2\)"):
        og.load_params(path, {"model": wider})


def test_invalid_arguments_leave_the_file_intact(tmp_path):
    path = tmp_path / "params.npz"
    og.save_params(path, [1.0])
    with pytest.raises(TypeError, match=r"save_params\(path, params\)"):
        og.save_params([2.0], path)
    with pytest.raises(TypeError, match="plain array"):
        og.save_params(path, np.ma.array([2.0], mask=[True]))
    assert og.load_params(path) == [1.0]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="damaged"):
        og.load_params(path)
