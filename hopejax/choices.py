"""Lists the values that config fields accept.

This module has no imports, so that configs can be validated without loading JAX or an image
library. Tests check that each tuple of names equals the keys of the registry that implements it.
"""

# The number of convolutions in each of a VGG's five blocks.
VGG_DEPTHS = {
    "vgg11": (1, 1, 2, 2, 2),
    "vgg13": (2, 2, 2, 2, 2),
    "vgg16": (2, 2, 3, 3, 3),
    "vgg19": (2, 2, 4, 4, 4),
}
# The type of a ResNet's residual blocks, and their number in each of its four stages.
RESNET_BLOCKS: dict[str, tuple[str, tuple[int, ...]]] = {
    "resnet18": ("basic", (2, 2, 2, 2)),
    "resnet34": ("basic", (3, 4, 6, 3)),
    "resnet50": ("bottleneck", (3, 4, 6, 3)),
    "resnet101": ("bottleneck", (3, 4, 23, 3)),
    "resnet152": ("bottleneck", (3, 8, 36, 3)),
}
TRANSFORMER = "vit"

# The keys of `hopejax.models.NETWORKS`, and the subset that has only dense layers.
NETWORK_NAMES = (
    "cifar",
    *VGG_DEPTHS,
    "resnet",
    *RESNET_BLOCKS,
    TRANSFORMER,
    "mlp",
    "mlp1",
    "mlp2",
    "linear",
)
DENSE_NETWORKS = ("linear", "mlp1", "mlp2", "mlp")

# The subset of the augmentations that the data loader applies, and the keys of
# `hopejax.augment.AUGMENTATIONS`.
CROP_AUGMENTATIONS = ("crop_flip", "random_resized_crop")
AUGMENTATION_NAMES = ("paper", "flip_shift", "flip_shift_cutout", *CROP_AUGMENTATIONS)

# The keys of `hopejax.penalty.PENALTIES`.
PENALTY_NAMES = ("hope", "soft_orthogonality", "mutual_coherence", "srip", "operator")

# The methods of `hopejax.fit_mixture`, and the subset that learns a projection.
FEATURE_METHODS = ("hope", "pca_mixture", "mixture", "spherical_kmeans", "kmeans")
PROJECTING_FEATURE_METHODS = ("hope", "pca_mixture")
MAX_COMPONENTS = 16384

# All but "fast" are Pillow's resampling filters, under timm's names.
INTERPOLATIONS = ("fast", "nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
CROP_MODES = ("center", "center_floor", "squash")
