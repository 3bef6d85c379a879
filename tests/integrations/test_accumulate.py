"""`distributed.accumulate` with no process group. test_distributed.py runs it on several ranks."""

import pytest
import torch
from samples import sample
from support import assert_same_bits

import torch_reduce_ops as redux
from torch_reduce_ops._integrations.ranks.open_tree import OpenTree, sizes_of_subtrees
from torch_reduce_ops.distributed import accumulate


@pytest.mark.parametrize("count", [1, 2, 12, 8192, 2 * 8192 + 5])
def test_an_open_tree_keeps_the_order_in_little_memory(count):
    terms, tree = sample("sum", torch.float32, (count, 8)), OpenTree()
    before = terms.clone()
    for term in terms:
        tree.push(term)
        assert len(tree.subtrees) <= count.bit_length()
    assert_same_bits(tree.finish(torch.float32), redux.sum(terms, 0))
    assert_same_bits(terms, before)


def test_a_rank_holds_few_subtrees():
    for start in (*range(70), 8190):
        tree = OpenTree(start)
        for length in range(1, 70):
            tree.push(None)
            sizes = sizes_of_subtrees(range(start, start + length))
            assert sizes == [part.size for part, _ in tree.subtrees]
            assert len(sizes) <= min(2 * length.bit_length(), length)


def test_sparse_gradients_stay_sparse():
    model = torch.nn.Embedding(5, 2, sparse=True)
    for index in accumulate(model, 3):
        (model(torch.tensor([index, 0, 4])).T @ torch.tensor([1.0, 1.0, 0.0])).sum().backward()
    assert model.weight.grad.to_dense()[:, 0].tolist() == [4, 1, 1, 0, 0]
    assert model.weight.grad.coalesce().indices().tolist() == [[0, 1, 2, 4]]
    torch.optim.SparseAdam(model.parameters()).step()


@pytest.mark.parametrize("kind", ["SGD", "SparseAdam", "Adagrad"])
def test_strict_lets_a_sparse_embedding_train(kind):
    model = torch.nn.Embedding(5, 2, sparse=True)
    optimizer, before = getattr(torch.optim, kind)(model.parameters(), lr=0.1), model.weight.clone()
    with redux.invariant(strict=True):
        for index in accumulate(model, 3):
            (model(torch.tensor([index, 1, 1])).sum() + model(torch.tensor([0])).sum()).backward()
        optimizer.step()
    assert (model.weight < before).all(1).tolist() == [True, True, True, False, False]


def test_one_dense_gradient_makes_the_sum_dense():
    model = torch.nn.Embedding(3, 2, sparse=True)
    for index in accumulate(model, 2):
        (model.weight if index else model(torch.tensor([1]))).sum().backward()
    assert model.weight.grad[:, 0].tolist() == [1, 2, 1]


def test_a_parameter_may_be_unfrozen_inside_the_loop():
    model = torch.nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    for index in accumulate(model, 5):
        model.bias.requires_grad_(index >= 2)
        model(torch.ones(2)).sum().backward()
    assert model.bias.grad.tolist() == [3]


@pytest.mark.parametrize("kind", ["parameter", "plain tensor", "added inside the loop"])
def test_a_gradient_outside_the_model_is_an_error(kind):
    model, scale = torch.nn.Linear(2, 1), torch.ones(1, requires_grad=True)
    scale = scale if kind == "plain tensor" else torch.nn.Parameter(scale)
    with pytest.raises(RuntimeError, match="no parameter of `model`"):
        for _ in accumulate(model, 3):
            if kind == "added inside the loop":
                model.scale = scale
            (model(torch.ones(2)) * scale).sum().backward()
    assert model.weight.grad is None


def test_inputs_may_have_gradients_and_other_modules_may_be_left_out():
    model, critic = torch.nn.Linear(2, 1), torch.nn.Linear(1, 1)
    for _ in accumulate(model, 3):
        x = torch.ones(2, requires_grad=True)
        model(x).sum().backward()
        critic(model(x)).sum().mul(0).backward(inputs=list(model.parameters()))
    assert model.bias.grad.tolist() == [3]
    assert critic.bias.grad is None


def test_unknown_wrappers_are_refused_before_any_work():
    class Engine(torch.nn.Sequential):
        def no_sync(self):
            pass

    linear = torch.nn.Linear(2, 2)
    linear(torch.ones(2)).sum().backward()
    for wrapper in (torch.nn.DataParallel(linear), Engine(linear)):
        with pytest.raises(ValueError, match=type(wrapper).__name__):
            accumulate(torch.nn.Sequential(wrapper), 2)
    assert linear.bias.grad.tolist() == [1, 1]


def test_no_step_is_taken_with_part_of_the_sum():
    model = torch.nn.Linear(2, 2)
    optimizer, loop = torch.optim.SGD(model.parameters()), accumulate(model, 3)
    for _ in loop:
        model(torch.ones(2)).sum().backward()
        break
    with pytest.raises(RuntimeError, match="did not end"):
        optimizer.step()
    assert model.weight.grad is None
    model(torch.ones(2)).sum().backward()
    optimizer.step()


def test_a_gradient_may_live_in_a_reused_buffer():
    model, buffer = torch.nn.ParameterList([torch.zeros(3)]), torch.empty(1, 3)
    for index in accumulate(model, 3):
        model[0].view(1, 3).backward(buffer.fill_(10.0**index))
    assert model[0].grad.tolist() == [111] * 3


def test_a_loop_that_never_began_leaves_no_old_gradients():
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    accumulate(model, 3)
    with pytest.raises(RuntimeError, match="did not end"):
        torch.optim.SGD(model.parameters()).step()


def test_a_closure_may_run_a_new_loop_after_a_broken_one():
    model = torch.nn.ParameterList([torch.zeros(1)])
    next(accumulate(model, 3))

    def closure():
        for _ in accumulate(model, 3):
            model[0].sum().backward()

    torch.optim.SGD(model.parameters(), 1.0).step(closure)
    assert model[0].item() == -3


def test_taking_every_index_before_any_backward_warns():
    with pytest.warns(UserWarning, match="no microbatch gave a gradient"):
        list(accumulate(torch.nn.Linear(2, 2), 3))


def test_bad_arguments():
    model = torch.nn.Linear(2, 2)
    for error, arguments in [
        (ValueError, (model, 0)),
        (TypeError, (model, 1.5)),
        (TypeError, (model.parameters(), 2)),
    ]:
        with pytest.raises(error, match="must be"):
            accumulate(*arguments)
