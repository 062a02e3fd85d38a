"""Adam agrees with PyTorch's, and SOAP is Adam in turned axes."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_same, weights
from small_agents import small
from torch import nn

import surefoot as sf

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("max_norm", [None, 0.05])
def test_adam_agrees_with_pytorchs(max_norm):
    ours = sf.nn.mlp(3, [8], 2)
    theirs, x = copy.deepcopy(ours), torch.randn(16, 3)
    optimizer = sf.nn.Adam(ours.parameters(), 0.01, betas=(0.7, 0.95), max_grad_norm=max_norm)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, betas=(0.7, 0.95))
    for _ in range(20):
        optimizer.minimize(ours(x).square().mean())
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or np.inf)
        reference.step()
    close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_adam_never_applies_a_non_finite_update(poison):
    net = sf.nn.mlp(3, [], 1)
    optimizer = sf.nn.Adam(net.parameters(), 0.1)
    optimizer.minimize(net(torch.ones(1, 3)).sum())
    before = copy.deepcopy((net.state_dict(), optimizer.state_dict()))
    optimizer.minimize(net(torch.ones(1, 3)).sum() * poison)
    before[1]["skipped"] += 1
    assert_same((net.state_dict(), optimizer.state_dict()), before)


def fit(kind, net, x, y, steps):
    optimizer = kind(net.parameters(), 0.05, betas=(0.9, 0.95))
    for step in range(steps):
        optimizer.lr.fill_(0.05 * (1 - step / steps))
        optimizer.minimize((net(x) - y).square().mean())
        if kind is sf.nn.Soap:
            optimizer.realign()
    return optimizer, (net(x) - y).square().mean().item()


def test_until_soap_realigns_its_steps_are_adams():
    ours, x, y = sf.nn.mlp(3, [8], 2), torch.randn(16, 3), torch.randn(16, 2)
    theirs = copy.deepcopy(ours)
    fit(sf.nn.Soap, ours, x, y, 32)
    fit(sf.nn.Adam, theirs, x, y, 32)
    close(ours.state_dict(), theirs.state_dict())


def test_soap_solves_a_problem_of_correlated_inputs_that_adam_does_not():
    torch.manual_seed(0)
    turn = torch.linalg.qr(torch.randn(8, 8)).Q
    x = torch.randn(256, 8) * torch.logspace(0, -2, 8) @ turn
    y, net = x @ torch.randn(8, 4), nn.Linear(8, 4, bias=False)
    _, adams = fit(sf.nn.Adam, copy.deepcopy(net), x, y, 500)
    _, soaps = fit(sf.nn.Soap, net, x, y, 500)
    assert soaps < adams / 100


def test_realigning_keeps_the_momentum_and_diagonalises_the_gradients():
    net = nn.Linear(5, 3, bias=False)
    optimizer, grads = sf.nn.Soap(net.parameters(), 0.01, betas=(0.5, 0.9)), torch.randn(64, 3, 5)
    momentum, spread = torch.zeros(3, 5), torch.zeros(5, 5)
    for grad in grads:
        optimizer.minimize((net.weight * grad).sum())
        optimizer.realign()
        momentum, spread = momentum.lerp(grad, 0.5), spread.lerp(grad.T @ grad, 0.1)
    (axes,) = optimizer.axes.values()
    close(axes.left @ optimizer.first_moment.view(3, 5) @ axes.right.T, momentum)
    close(axes.right.T @ spread @ axes.right, torch.linalg.eigvalsh(spread).diag())


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_soap_never_applies_a_non_finite_update(poison):
    net, x = sf.nn.mlp(3, [4], 1), torch.randn(8, 3)
    optimizer, _ = fit(sf.nn.Soap, net, x, 0, 40)
    before = copy.deepcopy((net.state_dict(), optimizer.state_dict()))
    optimizer.minimize(net(x).sum() * poison)
    before[1]["skipped"] += 1
    assert_same((net.state_dict(), optimizer.state_dict()), before)


def test_convolutions_wide_layers_and_frozen_ones_all_train_as_they_should():
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 4), nn.Linear(4, 600))
    net[2].requires_grad_(False)
    before = copy.deepcopy(net)
    optimizer, _ = fit(sf.nn.Soap, net, torch.randn(8, 2, 3, 3), 0, 40)
    moved = [not torch.equal(net[i].weight, before[i].weight) for i in (0, 2, 3)]
    assert moved == [True, False, True]
    assert all(x.isfinite().all() and x.numel() < 600**2 for x in optimizer.buffers())


def test_ppo_with_soap_resumes_exactly():
    env = sf.make("Pendulum-v1", 4, seed=0)
    unbroken = small("PPO", env, optimizer="soap", n_epochs=10).learn(96)
    unbroken.save("agent")
    unbroken.learn(96)
    assert unbroken.optimizer.aligned_at == 120
    assert_same(weights(sf.load("agent").learn(96)), weights(unbroken))
