"""Each kind of operation along a run-time length, with NaN past it."""

import pytest
from support.extents import FROM_TWO, FROM_ZERO, NUMBERED, compare

from minigrad import Context, Tensor


@pytest.mark.parametrize("name", FROM_ZERO)
@Context(DEV="NUMPY")
def test_one_capture_serves_every_length(name):
    assert compare(FROM_ZERO[name], [3, 5, 12, 1, 0, 8, 2]) == 2


@pytest.mark.parametrize("name", ["linear", "attention", "joined"])
@pytest.mark.parametrize("first", [0, 1, 8])
@Context(DEV="NUMPY")
def test_a_capture_made_at_a_special_length_serves_the_others(name, first):
    assert compare(FROM_ZERO[name], [first, first, 5, 0, 1, 9]) == 2


@pytest.mark.parametrize("name", FROM_TWO)
@Context(DEV="NUMPY")
def test_one_capture_serves_every_length_with_enough_elements(name):
    assert compare(FROM_TWO[name], [3, 5, 12, 8, 2, 4]) == 2


@pytest.mark.parametrize("name", NUMBERED)
@Context(DEV="NUMPY")
def test_operations_that_need_the_number_are_exact(name):
    compare(NUMBERED[name], [3, 5, 3, 12, 1, 5, 3])


COMPILED = ["linear", "contracted", "merged", "causal attention with dropout", "embedded", "loss"]


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_kernels(name):
    assert compare(FROM_ZERO[name], [70, 70, 0, 1, 33], 3, 16) == 2


def test_the_gradient_of_a_sorted_view():
    view = Tensor([[3.0, 1.0, 2.0]]).reshape(3)
    assert (view.sort()[0] * Tensor([1, 2, 3]) + view).sum().gradient(view)[0].tolist() == [4, 2, 3]
