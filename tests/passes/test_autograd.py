"""Steps that are trimmed and use autograd in ways that a graph without writes and grad modes could get wrong."""

import pytest
import torch
from torch import nn

import padlight

from optimiser_support import Learner, share_of_eager_arithmetic
from support import graph


def running_prototypes(net, h):
    scores = h @ net.prototypes
    net.prototypes.data.mul_(0.5).add_(0.1)
    return scores


def binarised_for_a_moment(net, h):
    kept = net.weight.data.clone()
    net.weight.data.sign_()
    scores = h @ net.weight
    net.weight.data.copy_(kept)
    return scores


def overwritten(net, h):
    return h @ net.weight.clone().copy_(net.prototypes)


def through_complex_numbers(net, h):
    spectrum = torch.fft.rfft(net.weight)
    return h * spectrum.abs().mean().detach() + torch.fft.irfft(spectrum * 2)[0]


def reinterpreted(net, h):
    return h * net.prototypes[0].view(torch.int64).remainder(5)


def written_by_out(net, h):
    return h * torch.sum(net.prototypes, 0, out=net.prototypes.new_empty(0))


def saved_in_half(net, h):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x.double()):
        scales = net.weight.sin()
    return h * scales.sum(0)


LAYERS = running_prototypes, binarised_for_a_moment, overwritten, through_complex_numbers, reinterpreted, written_by_out


@pytest.mark.parametrize("layer", [*LAYERS, saved_in_half])
def test_gradients_are_those_of_the_eager_step(layer):
    net = nn.ModuleDict({"first": nn.Linear(4, 16)})
    net.weight = nn.Parameter(torch.randn(16, 16))
    net.register_buffer("prototypes", torch.randn(16, 16))
    module = Learner(net, lambda net, batch: layer(net, net["first"](batch.x))[:5].sin().mean())
    module.check = "off"
    graphs = [graph(300, 10, index) for index in range(2)]
    share_of_eager_arithmetic(module, lambda: padlight.PaddedDataModule(graphs, batch_size=1))
