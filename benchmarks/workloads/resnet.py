"""A network with ResNet-18's shape and random weights, imported through `torch.export`."""

import torch
from torch import nn
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program


def normalised(inputs, outputs, window, stride):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            normalised(inputs, outputs, 3, stride), nn.ReLU(), normalised(outputs, outputs, 3, 1)
        )
        self.shortcut = normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.path(x) + self.shortcut(x))


def resnet(batch=16, size=224, classes=1000):
    """The Relax module, whose `main` takes the images, and the torch module."""
    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)
    network = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).eval()
    with torch.no_grad():
        program = torch.export.export(network, (torch.zeros(batch, 3, size, size),))
    mod = from_exported_program(program, unwrap_unit_return_tuple=True)
    return relax.transform.DecomposeOpsForInference()(mod), network
