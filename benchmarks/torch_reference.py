"""hopejax's networks and update rule, implemented efficiently in PyTorch."""

import torch
from torch import nn


def build_model(layers: list[dict], channels: int, image_size: int) -> nn.Sequential:
    """Builds a model from hopejax's layer specs, given as dicts so that no JAX is needed."""
    modules: list[nn.Module] = []
    for layer in layers:
        if layer["kind"] == "MaxPoolSpec":
            modules.append(nn.MaxPool2d(2, ceil_mode=True))
            image_size = -(-image_size // 2)
            continue
        if layer["kind"] == "DropoutSpec":
            modules.append(nn.Dropout(layer["rate"]))
            continue
        features, size, stride = layer["features"], layer["size"], layer["stride"]
        is_model = layer["kind"] == "ModelLayerSpec"
        bias = is_model and not layer["norm"]
        if size:
            linear = nn.Conv2d(channels, features, size, stride, (size - 1) // 2, bias=bias)
            modules.append(linear)
        else:
            linear = nn.Linear(channels * image_size * image_size, features, bias=bias)
            modules += [_FlattenChannelsLast(), linear]
        linear.is_projection = not is_model
        channels, image_size = features, image_size // stride if size else 1
        if is_model and layer["norm"]:
            modules.append((nn.BatchNorm2d if size else nn.BatchNorm1d)(features, eps=1e-3))
        if is_model and layer["relu"]:
            modules.append(nn.ReLU(inplace=True))
        if is_model and layer["dropout"]:
            modules.append(nn.Dropout(layer["dropout"]))
    return nn.Sequential(*modules).to(memory_format=torch.channels_last)


class _FlattenChannelsLast(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(0, 2, 3, 1).flatten(1) if x.ndim == 4 else x


def get_linear_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "is_projection")]


@torch.no_grad()
def load_kernels(model: nn.Module, kernels: list) -> None:
    """Copies Flax `kernels` into the layers of `model`, in order, and zeroes the biases."""
    for layer, kernel in zip(get_linear_layers(model), kernels, strict=True):
        kernel = torch.from_numpy(kernel)
        layer.weight.copy_(kernel.permute(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T)
        if layer.bias is not None:
            layer.bias.zero_()


class Trainer:
    """A HOPE training step with fused SGD and the closed-form penalty gradient."""

    def __init__(
        self, model: nn.Module, *, learning_rate: float, beta: float, bfloat16: bool, mode: str
    ) -> None:
        self.model = model
        self.beta = beta
        self.bfloat16 = bfloat16
        self.projections = [m.weight for m in get_linear_layers(model) if m.is_projection and beta]
        groups = [
            {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 5e-4},
            {"params": [p for p in model.parameters() if p.ndim == 1]},
        ]
        self.optimizer = torch.optim.SGD(groups, lr=learning_rate, momentum=0.9, fused=True)
        self.forward = model
        self.penalty_grad_fn = _compute_penalty_grad
        if mode != "eager":
            self.forward = torch.compile(model, mode=mode, dynamic=False)
            if next(model.parameters()).is_cuda:  # Its dozen kernel launches matter there.
                self.penalty_grad_fn = torch.compile(_compute_penalty_grad, dynamic=False)

    def _compute_logits(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bfloat16):
            return self.forward(images).float()

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self._compute_logits(images), labels)
        loss.backward()
        with torch.no_grad():
            for kernel in self.projections:
                kernel.grad.add_(self.penalty_grad_fn(kernel), alpha=self.beta)
            self.optimizer.step()
            for kernel in self.projections:
                kernel.div_(torch.linalg.vector_norm(kernel, dim=(1, 2, 3), keepdim=True))
        return loss.detach()

    @torch.no_grad()
    def predict(self, images: torch.Tensor) -> torch.Tensor:
        return self._compute_logits(images)


def _compute_penalty_grad(kernel: torch.Tensor) -> torch.Tensor:
    filters = kernel.flatten(1)
    norms = filters.norm(dim=1, keepdim=True)
    unit_filters = filters / norms
    cosines = (unit_filters @ unit_filters.T).fill_diagonal_(0)
    gradient = (
        cosines.sign() @ unit_filters - cosines.abs().sum(1, keepdim=True) * unit_filters
    ) / norms
    return gradient.view(kernel.shape)
