"""The PyTorch worker of transfer.py: logistic regression on frozen DINOv2-small at 224 pixels.

It requires torchvision and transformers, but not JAX.
"""

import sys
from pathlib import Path

import torch
from torchvision import datasets
from torchvision.transforms import v2
from transformers import AutoModel

PREPROCESS = v2.Compose(
    [
        v2.Resize(224, v2.InterpolationMode.BICUBIC),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    ]
)
L2_COEFFICIENTS = (1e-3, 1e-2, 1e-1, 1.0, 10.0)
FOLD_COUNT = 5


@torch.no_grad()
def extract_features(model: torch.nn.Module, directory: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the class token followed by the mean patch token of each image, and its label."""
    images = datasets.ImageFolder(directory, PREPROCESS)
    features = []
    for pixels, _ in torch.utils.data.DataLoader(images, batch_size=16):
        tokens = model(pixels).last_hidden_state
        features.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return torch.cat(features), torch.tensor(images.targets)


def predict_logits(features, labels, test_features, l2_coefficient: float) -> torch.Tensor:
    """Fits a logistic regression to `features` by L-BFGS, and applies it to `test_features`."""
    mean = features.mean(0)
    layer = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(layer(features - mean), labels)
        loss = loss + l2_coefficient / 2 * layer.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return layer(test_features - mean).detach()


def count_validation_errors(features, labels, l2_coefficient: float) -> int:
    error_count = 0
    for fold in range(FOLD_COUNT):
        mask = torch.arange(len(labels)) % FOLD_COUNT == fold
        logits = predict_logits(features[~mask], labels[~mask], features[mask], l2_coefficient)
        error_count += int((logits.argmax(1) != labels[mask]).sum())
    return error_count


def main(directory: Path) -> None:
    """Prints the test error in percent with the class token, and with the mean patch token too."""
    torch.manual_seed(0)
    model = AutoModel.from_pretrained("facebook/dinov2-small", use_kernels=False).eval()
    features, labels = extract_features(model, directory / "train")
    test_features, test_labels = extract_features(model, directory / "test")
    for width in (features.shape[1] // 2, features.shape[1]):
        inputs = features[:, :width]
        coefficient = min(L2_COEFFICIENTS, key=lambda x: count_validation_errors(inputs, labels, x))
        logits = predict_logits(inputs, labels, test_features[:, :width], coefficient)
        print(100 * (logits.argmax(1) != test_labels).double().mean().item())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
