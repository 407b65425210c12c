"""The front end's kernels against the float64 reference, on every back end."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stegfast import filters, functional, reference

from .common import BLOCK, BOUND, assert_within, kernels_run, photographs, pixels, relative

LAST = torch.channels_last
SELECTIONS = [(s, d, m) for s in (True, False) for d in (True, False) for m in (True, False) if s or d or m]


def compare(backend, x, name="joint_residuals", tensors=None, lay_out=lambda grad: grad, **options):
    """Checks the output, and the gradients of `x` and of the other `tensors`."""
    tensors = {"x": x, **(tensors or {})}
    ours = {
        k: t.to(backend.device).detach().requires_grad_(t.is_floating_point()) for k, t in tensors.items()
    }
    exact = {k: t.double().detach().requires_grad_() for k, t in tensors.items()}
    found = getattr(functional, name)(**ours, **options)
    assert found.is_contiguous(memory_format=options.get("memory_format", torch.contiguous_format))
    options |= {"out_dtype": None}
    expected = getattr(reference, name)(**exact, **options)
    assert_within(found, expected)
    if not found.requires_grad:
        return

    grad = torch.randn(found.shape).to(found.dtype)
    if options.get("activation", "tlu") == "tlu":
        # Only the integer SRM taps put a response exactly on the bound in every arithmetic.
        raw = getattr(reference, name)(**exact, **options | {"activation": None})
        distance = (raw.abs() - options.get("threshold", 3.0)).abs()
        exact_taps = options.get("dct", True) is False and "weight" not in tensors
        grad = grad if exact_taps else grad * (distance > BOUND)
    grad = lay_out(grad.to(backend.device))
    found.backward(grad)
    expected.backward(grad.cpu().double())
    for key, tensor in ours.items():
        if key == "x" and tensor.requires_grad:
            assert_within(tensor.grad, exact[key].grad)
        elif key != "x" and exact[key].grad.any():
            assert relative(tensor.grad, exact[key].grad) < BLOCK


@pytest.mark.parametrize(("srm", "dct", "minmax"), SELECTIONS)
def test_channel_selections(backend, srm, dct, minmax):
    compare(backend, pixels(2, 1, 9, 13).float(), srm=srm, dct=dct, minmax=minmax)


@pytest.mark.parametrize("padding", ["zeros", "reflect", "valid"])
@pytest.mark.parametrize("activation", [None, "tlu", "tanh"])
def test_activations_and_paddings(backend, activation, padding):
    compare(backend, photographs(1, 11, 9).float(), activation=activation, padding=padding, threshold=2.5)


@pytest.mark.parametrize("normalize", [True, False])
def test_ties_and_the_bound_are_exact(backend, normalize):
    x = pixels(1, 1, 15, 15).float()
    raw = reference.joint_residuals(x, dct=False, activation=None, normalize=normalize)
    assert (raw.abs() == 2).sum() > 100 and (raw[:, :8] == raw[:, 30:31]).sum(1).max() > 2
    compare(backend, x, dct=False, threshold=2.0, normalize=normalize)


@pytest.mark.parametrize(
    ("shape", "padding"),
    [
        ((1, 1, 1, 1), "zeros"),
        ((1, 1, 1, 131), "zeros"),
        ((1, 1, 70, 2), "zeros"),
        ((2, 1, 3, 3), "reflect"),
        ((1, 1, 4, 16), "reflect"),
        ((1, 1, 5, 5), "valid"),
        ((2, 3, 6, 7), "reflect"),
        ((0, 1, 8, 8), "zeros"),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_awkward_shapes(backend, shape, padding, layout):
    def alike(grad):
        return grad.contiguous(memory_format=layout)

    compare(backend, pixels(*shape).float(), lay_out=alike, padding=padding, memory_format=layout)


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        (torch.uint8, None),
        (torch.uint8, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.float32),
        (torch.float16, None),
    ],
)
def test_types(backend, dtype, out_dtype, layout):
    compare(backend, pixels(1, 1, 8, 11).to(dtype), out_dtype=out_dtype, memory_format=layout)


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda grad: grad.mT.contiguous().mT,
        lambda grad: torch.cat([grad, grad], 1)[:, 104:],
        lambda grad: torch.cat([grad, grad], 1).contiguous(memory_format=LAST)[:, 104:],
        lambda grad: grad[:1, :1, :1, :1].expand_as(grad),
    ],
    ids=["transposed", "sliced", "sliced channels last", "expanded"],
)
def test_strided_images_and_gradients(backend, lay_out):
    compare(backend, pixels(2, 2, 21, 9).float()[:, 1:, ::3].mT, lay_out=lay_out, activation="tanh")


@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_outputs_larger_than_the_cache(backend, layout):
    if backend.interpreted:
        pytest.skip("too slow in the interpreter")
    compare(backend, photographs(1, 211, 301).float(), padding="reflect", memory_format=layout)


def test_impulse_responses_are_the_filters(backend):
    x = torch.zeros(1, 1, 5, 5, device=backend.device)
    x[..., 2, 2] = 1
    found = functional.joint_residuals(x, minmax=False, activation=None)[0].flip(1, 2)
    assert_within(found, torch.cat([filters.srm(), filters.dct()])[:, 0], 1e-6)


@pytest.mark.parametrize("activation", [None, "tlu", "tanh"])
@pytest.mark.parametrize("trainable", [False, True])
def test_a_nan_reaches_every_output_whose_taps_cover_it(backend, activation, trainable):
    x, taps = pixels(1, 1, 9, 9).float(), torch.cat([filters.srm(), filters.dct()])
    x[..., 4, 4] = torch.nan
    weight = taps.to(backend.device) if trainable else None
    found = (
        functional.joint_residuals(x.to(backend.device), activation=activation, weight=weight)[0]
        .isnan()
        .cpu()
    )
    covered = taps[:, 0].flip(1, 2) != 0
    groups = [group.any(0) for group in covered[:30].split(filters.GROUP_SIZES) for _ in range(2)]
    assert found[:, 2:7, 2:7][torch.cat([covered, torch.stack(groups)])].all()
    assert found.sum() == found[:, 2:7, 2:7].sum()


@pytest.mark.parametrize(("srm", "dct", "minmax"), SELECTIONS)
def test_trainable_residuals(backend, srm, dct, minmax):
    weight = torch.cat([filters.srm(False)] * (srm or minmax) + [filters.dct()] * dct)  # integers, so ties
    layout = LAST if dct else torch.contiguous_format
    options = {"srm": srm, "dct": dct, "minmax": minmax, "padding": "reflect", "memory_format": layout}
    compare(backend, pixels(1, 2, 7, 10).float(), tensors={"weight": weight}, **options)


@given(
    weight=st.tuples(st.integers(1, 35), st.integers(1, 3), st.integers(1, 5), st.integers(1, 5)),
    size=st.tuples(st.integers(5, 40), st.integers(5, 300)),
    margins=st.none() | st.tuples(*[st.integers(0, 4)] * 4),
    padding=st.sampled_from(["zeros", "reflect", "valid"]),
    activation=st.sampled_from([None, "tlu", "tanh"]),
    layouts=st.tuples(*[st.sampled_from([torch.contiguous_format, LAST])] * 2),
    bias=st.booleans(),
)
def test_filter_banks(backend, weight, size, margins, padding, activation, layouts, bias):
    size = [5 + side % 6 for side in size] if backend.interpreted else size
    tensors = {"weight": torch.randn(weight) / 50} | ({"bias": torch.randn(weight[0])} if bias else {})
    options = {"margins": margins, "padding": padding, "activation": activation, "memory_format": layouts[0]}
    x = pixels(2, weight[1], *size).float()
    compare(
        backend, x, "filter_bank", tensors, lambda grad: grad.contiguous(memory_format=layouts[1]), **options
    )


@pytest.mark.parametrize("padding", ["zeros", "reflect", "valid"])
@pytest.mark.parametrize(("size", "activation"), [(3, None), (5, "tlu"), (2, "tanh")])
@pytest.mark.parametrize("layout", [torch.contiguous_format, LAST])
def test_a_bank_on_many_channels_takes_the_blocks_kernels(instruction_set, size, activation, padding, layout):
    tensors = {"weight": torch.randn(21, 9, size, size) / 500, "bias": torch.randn(21)}
    options = {"padding": padding, "activation": activation, "memory_format": layout}
    with kernels_run() as calls:
        compare(instruction_set, pixels(2, 9, 11, 19).float(), "filter_bank", tensors, **options)
    assert calls.keys() == {"sweep", "sweep_backward"}


def test_a_saturated_tanh_keeps_its_small_gradient(backend):
    x = torch.linspace(-20, 20, 81).view(1, 1, 9, 9).to(backend.device).requires_grad_()
    functional.filter_bank(x, x.new_ones(1, 1, 1, 1), activation="tanh", threshold=1.0).sum().backward()
    torch.testing.assert_close(x.grad.double(), x.detach().double().cosh() ** -2, rtol=1e-5, atol=0)


def test_a_lazily_negated_view_is_read_with_its_sign(backend):
    def negated(tensor):
        return torch.complex(tensor, -tensor).conj().imag

    x, weight = pixels(1, 1, 7, 8).float().to(backend.device), filters.srm().to(backend.device)
    assert negated(x).is_neg() and torch.equal(negated(x), x)
    expected = functional.filter_bank(x, weight.requires_grad_())
    assert torch.equal(functional.filter_bank(negated(x), negated(weight.detach())), expected)
    grads = [
        torch.autograd.grad(expected, weight, g, True)[0] for g in (expected, negated(expected.detach()))
    ]
    assert torch.equal(*grads)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_outputs_round_as_torch_does(instruction_set, dtype):
    x = torch.randn(1, 1, 64, 64) * 10 ** (14 * torch.rand(1, 1, 64, 64) - 8)
    found = functional.filter_bank(x, torch.ones(1, 1, 1, 1), activation=None, out_dtype=dtype)
    assert torch.equal(found, x.to(dtype))


def test_results_repeat_bit_for_bit(backend):
    x = (
        pixels(3, 1, *((9, 9) if backend.interpreted else (67, 90)))
        .float()
        .to(backend.device)
        .requires_grad_()
    )
    weight = filters.srm().to(backend.device).requires_grad_()

    def run():
        out = torch.cat([functional.joint_residuals(x), functional.filter_bank(x, weight)], 1)
        return out, *torch.autograd.grad(out, (x, weight), out)

    assert all(map(torch.equal, run(), run()))
