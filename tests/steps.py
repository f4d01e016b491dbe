"""Watch the steps of a real run, to compute one of them again in another way."""

import copy
from types import SimpleNamespace
from unittest import mock

import torch
import transformers as hf
from support import gradients, train

import train_ddp
from vlm_ddp.nets.check.gradients import set_up


def watch(model, dataset, output, *more):
    """A run of two steps. Returns the second, in which the model differs from its reference.

    `reference` and `policy` are plain `transformers` models, as they were before each step.
    """
    train_step, steps = train_ddp.train_step, []

    def watched(job, model, batches, count, *others):
        weights = copy.deepcopy(model.net.state_dict())
        sums, grad_norm = train_step(job, model, batches, count, *others)
        step = SimpleNamespace(job=job, model=model, weights=weights, batches=batches)
        step.loss = sums["loss"] / count
        step.gradients = gradients(model.net)
        steps.append(step)
        return sums, grad_norm

    with mock.patch.object(train_ddp, "train_step", watched):
        two_steps = ("--max-steps", 2, "--max-grad-norm", 0, "--no-validation", "--lr", 3e-3)
        train(model, dataset, output, *two_steps, *more)
    first, step = steps
    set_up(step.model, "none")
    step.reference = with_weights(step.model.net, first.weights)
    step.policy = with_weights(step.model.net, step.weights)
    step.processor = step.job.task.processor
    step.examples = step.job.train_set
    step.indices = [index for batch in step.batches for index in batch.indices]
    return step


def with_weights(net, weights):
    net = copy.deepcopy(net)
    net.load_state_dict(weights)
    net.zero_grad()
    return net


def reloaded(folder, net):
    """The same weights in a model that our code has never touched."""
    fresh = hf.AutoModelForImageTextToText.from_pretrained(folder)
    fresh.load_state_dict(net.state_dict())
    return fresh


def assert_same_step(step, loss, net):
    loss.backward()
    found = gradients(net)
    expected = {name: found[name] for name in step.gradients}
    assert sum(gradient.abs().sum() for gradient in expected.values()) > 1e-3
    torch.testing.assert_close(step.loss, loss.detach().float(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(step.gradients, expected, atol=2e-5, rtol=1e-3)
