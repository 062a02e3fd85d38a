import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

import surefoot as sf
from surefoot.bridge import dlpack, jax_setup

KEPT = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.float16,
    torch.bfloat16,
    torch.float32,
]
NARROWED = {torch.float64: torch.float32, torch.int64: torch.int32}
CUDA = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda")],
)


@st.composite
def views(draw, device):
    """Any shape over any strides and offset: transposed, stepped, expanded, 0-d and empty."""
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 33]), max_size=3))
    strides = [draw(st.sampled_from([0, 1, 2, 3, 21, 40])) for _ in shape]
    dtype = draw(st.sampled_from([*KEPT, *NARROWED]))
    memory = (torch.arange(4000, device=device) % 101 - 1).clamp(min=0).to(dtype)
    return memory.as_strided(shape, strides, draw(st.integers(0, 9)))


def check_crossing(tensor):
    expected = tensor.to(NARROWED.get(tensor.dtype, tensor.dtype), copy=True)
    staged = dlpack.stage(tensor)
    assert staged.stride() == torch.empty(tensor.shape).stride()
    assert staged.data_ptr() % 64 == 0 and staged.storage_offset() == 0
    array = sf.bridge.to_jax(tensor)
    if tensor.numel():
        assert staged.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()
        assert array.unsafe_buffer_pointer() % 64 == 0
    tensor.untyped_storage().fill_(1)  # JAX alone holds its copy
    back = sf.bridge.to_torch(jax.jit(lambda x: x)(array))
    assert back.device == tensor.device and back.shape == tensor.shape
    assert_same(back, expected)
    sf.bridge.to_torch(array).zero_()  # and PyTorch alone holds its own
    assert_same(sf.bridge.to_torch(array), expected)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", CUDA])
@given(data=st.data())
def test_any_view_crosses_with_its_values_in_a_buffer_of_its_own(place, data):
    check_crossing(data.draw(views(place)))


@pytest.mark.parametrize("place", ["cpu", CUDA])
def test_the_views_that_users_reported(place):
    for row in range(5):
        check_crossing(torch.rand(5, 3, device=place)[row])
    check_crossing(torch.rand(21, device=place).as_strided((1, 7, 3), (1, 3, 1)))
    values = torch.rand(4, device=place)
    assert_same(
        sf.bridge.to_torch(sf.bridge.to_jax(torch.complex(values, values).conj().imag)), -values
    )


@pytest.mark.parametrize("place", ["cpu", CUDA])
def test_memory_that_is_reused_at_once_changes_no_result(place):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: jnp.sin(y), x) * 0 + x)
    results = []
    for value in range(40):
        source = torch.full((256, 256), float(value), device=place)
        results.append(sf.bridge.to_torch(slow(sf.bridge.to_jax(source))))
        source.fill_(-1)
    assert [result.unique().tolist() for result in results] == [[value] for value in range(40)]


def test_an_integer_that_does_not_fit_is_an_error_unless_x64_is_on():
    for big in (torch.tensor([1, 2**40]), np.array([-(2**31) - 1]), np.uint64(2**32)):
        with pytest.raises(sf.ConfigError, match="jax_enable_x64"):
            sf.bridge.to_jax(big)
    with jax.enable_x64():
        assert sf.bridge.to_jax(torch.tensor(2**40)).item() == 2**40
        assert sf.bridge.to_jax(torch.tensor(0.1, dtype=torch.float64)).item() == 0.1


def test_pytrees_keep_their_structure_and_keys_get_a_cure():
    back = sf.bridge.to_torch(
        sf.bridge.to_jax({"a": [torch.ones(2), None], "b": (np.arange(3)[::-1], "text")})
    )
    assert_same(
        back, {"a": [torch.ones(2)], "b": (torch.tensor([2, 1, 0], dtype=torch.int32), "text")}
    )
    with pytest.raises(sf.ConfigError, match="key_data"):
        sf.bridge.to_torch(jax.random.key(0))


def model(params, x, count, power=2):
    y = jnp.tanh(x @ params["w"]) * count
    return {"y": y, "rank": y.argmax(), "unused": x**power}


@pytest.mark.parametrize("reduce", [lambda y: y.sum(), lambda y: y.mean(), lambda y: y[1, 0]])
def test_torch_function_has_jaxs_gradient(reduce, device):
    w, x = torch.randn(2, 3).T, torch.randn(4, 3)
    inputs = [value.to(device).requires_grad_() for value in (w, x)]
    result = sf.bridge.torch_function(jax.jit(model))(
        {"w": inputs[0]}, inputs[1], count=torch.tensor(3)
    )
    assert result["y"].device == result["rank"].device == device
    reduce(result["y"].mul_(2)).backward()
    expected = jax.grad(lambda w, x: reduce(2 * model({"w": w}, x, 3)["y"]), (0, 1))(
        w.numpy(), x.numpy()
    )
    for tensor, gradient in zip(inputs, expected, strict=True):
        np.testing.assert_allclose(
            tensor.grad.cpu(), gradient, atol=2e-2 if device.type == "cuda" else 1e-5
        )


def test_torch_function_passes_gradcheck_and_keeps_its_graph_only_if_asked():
    function = sf.bridge.torch_function(lambda x, y: (jnp.sin(x) * y, x.sum()))
    inputs = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    with jax.enable_x64():
        assert torch.autograd.gradcheck(function, inputs)
    total = function(*inputs)[1]
    total.backward(retain_graph=True)
    total.backward()
    assert inputs[0].grad.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="retain_graph"):
        total.backward()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".3"}, "None"),
    ],
)
def test_jax_shares_the_gpu_unless_the_user_says_otherwise(given, expected):
    clean = {key: value for key, value in os.environ.items() if not key.startswith("XLA_")}
    script = "import surefoot, os; print(os.environ.get('XLA_PYTHON_CLIENT_PREALLOCATE'))"
    assert (
        subprocess.check_output(
            [sys.executable, "-c", script], env=clean | given, text=True
        ).strip()
        == expected
    )


@pytest.mark.parametrize(
    "versions",
    [{"mujoco": "4.2.0", "mujoco-mjx": "4.2.0"}, {"mujoco-mjx": "3.3.0"}, {"jax": "0.4.30"}],
)
def test_versions_that_cannot_work_name_those_that_can(versions, monkeypatch):
    real = jax_setup.installed
    monkeypatch.setattr(
        jax_setup, "installed", lambda name: Version(versions.get(name, str(real(name))))
    )
    with pytest.raises(
        sf.DependencyError, match=r"pip install .*mujoco==3\.17\.0 mujoco-mjx==3\.17\.0"
    ):
        sf.make("brax/hopper")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(sf.DependencyError, match=r'pip install "surefoot\[jax\]"'):
        sf.make("brax/hopper")


def test_big_endian_arrays_keep_their_values():
    for kind in (">f4", ">i4"):
        assert sf.bridge.to_jax(np.array([1, 2], kind)).tolist() == [1, 2]


def test_gradients_pass_through_complex_results():
    def gradient(fft):
        x = torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
        return torch.autograd.grad(fft(x).abs().sum() + fft(x).imag.sum(), x)

    torch.testing.assert_close(
        gradient(sf.bridge.torch_function(jnp.fft.rfft)), gradient(torch.fft.rfft)
    )
