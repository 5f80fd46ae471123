"""The heads and adapters that `transfer.py methods` compares on the default backbone."""

import functools
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import hopejax
from hopejax.analysis import load_model
from hopejax.conversion import plan_transfer
from hopejax.training.ridge import fit_ridge_classifier

IMAGE_SIZE = 98
CLASS_COUNT = 10
BATCH_SIZE = 20
HEAD_RANK = 32
HEAD_STEPS = 100
HEAD_LEARNING_RATES = (0.01, 0.03, 0.1, 0.3)
FOLD_COUNT = 4
ADAPTER_RANK = 8
ADAPTER_EPOCHS = 3
ADAPTER_LEARNING_RATE = 1e-3
LAST_FROZEN_BLOCK = "block_9"
ADAPTED_BLOCKS = ("block_10", "block_11")


def compute_error(logits, labels) -> float:
    return 100 * float(np.mean(logits.argmax(1) != labels))


def compute_loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def apply_layer(layer, features):
    return features @ layer["kernel"] + layer["bias"]


def map_batches(function, array):
    batches = np.split(array, len(array) // BATCH_SIZE)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(function, batches))


def measure_ridge(features, labels) -> float:
    """Returns the test error of ridge regression. The arguments are dicts with both splits."""
    layer = fit_ridge_classifier(features["train"], labels["train"], np.ones(CLASS_COUNT))
    return compute_error(apply_layer(layer, features["test"]), labels["test"])


def measure_head(head: nn.Module, is_constrained: bool, features, labels) -> float:
    """Returns the test error of `head`, trained by SGD at a cross-validated learning rate."""

    @jax.jit
    def predict_logits(inputs, targets, test_inputs, learning_rate):
        normalize = functools.partial(
            jax.nn.standardize, axis=0, mean=inputs.mean(0), variance=inputs.var(0)
        )
        optimizer = optax.chain(
            optax.add_decayed_weights(0.1),
            optax.sgd(lambda step: learning_rate * (1 - step / HEAD_STEPS), momentum=0.9),
        )
        if is_constrained:
            optimizer = hopejax.hope(optimizer, beta=1.5e-3)
        inputs = normalize(inputs)

        def run_step(_, carry):
            params, state = carry
            gradients = jax.grad(lambda x: compute_loss(head.apply(x, inputs), targets))(params)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        params = head.init(jax.random.key(0), inputs)
        params, _ = jax.lax.fori_loop(0, HEAD_STEPS, run_step, (params, optimizer.init(params)))
        return head.apply(params, normalize(test_inputs))

    inputs, targets = features["train"], labels["train"]

    def cross_validate(learning_rate: float) -> float:
        errors = []
        for fold in range(FOLD_COUNT):
            mask = np.arange(len(targets)) % FOLD_COUNT == fold
            logits = predict_logits(inputs[~mask], targets[~mask], inputs[mask], learning_rate)
            errors.append(compute_error(logits, targets[mask]))
        return np.mean(errors)

    learning_rate = min(HEAD_LEARNING_RATES, key=cross_validate)
    logits = predict_logits(inputs, targets, features["test"], learning_rate)
    return compute_error(logits, labels["test"])


def extract_features(model, state, pixels):
    """Returns the features of `pixels`, and the activations after `LAST_FROZEN_BLOCK`."""
    outputs = {}

    def record_outputs(next_fn, args, kwargs, context):
        outputs[context.module.name] = next_fn(*args, **kwargs)
        return outputs[context.module.name]

    with nn.intercept_methods(record_outputs):
        features = model.adapter.compute_features(state.variables, state.normalize(pixels))
    return features, outputs[LAST_FROZEN_BLOCK]


def compute_adapted_features(model, variables, adapters, activations):
    """Runs the last blocks on cached `activations`, with low-rank `adapters` on dense layers."""

    def apply_adapter(next_fn, args, kwargs, context):
        if context.module.name == LAST_FROZEN_BLOCK:
            return activations  # XLA removes the earlier blocks, whose outputs are unused.
        outputs = next_fn(*args, **kwargs)
        adapter = adapters.get("/".join(context.module.path[1:]))
        if adapter and context.method_name == "__call__":
            outputs += args[0] @ adapter["projection_kernel"] @ adapter["kernel"]
        return outputs

    with nn.intercept_methods(apply_adapter):
        return model.adapter.compute_features(variables, np.zeros((1, *model.image_shape), "f4"))


def measure_adapters(model, is_constrained: bool, features, activations, labels) -> float:
    """Trains adapters under the fixed ridge classifier, refits that, and returns its test error."""
    rng = np.random.default_rng(0)
    adapters = {}
    for path, (in_features, width) in model.network.layers[0].config.kernel_shapes.items():
        if path.startswith(ADAPTED_BLOCKS):
            projection, _ = np.linalg.qr(rng.standard_normal((in_features, ADAPTER_RANK), "f4"))
            kernel = np.zeros((ADAPTER_RANK, width), "f4")
            adapters[path] = {"projection_kernel": projection, "kernel": kernel}
    batch_count = len(labels["train"]) // BATCH_SIZE
    schedule = optax.linear_schedule(ADAPTER_LEARNING_RATE, 0, ADAPTER_EPOCHS * batch_count)
    optimizer = hopejax.stiefel(optax.adam(schedule)) if is_constrained else optax.adam(schedule)
    layer = fit_ridge_classifier(features["train"], labels["train"], np.ones(CLASS_COUNT))
    variables = jax.device_put(model.predictor.variables)
    features_fn = jax.jit(functools.partial(compute_adapted_features, model))

    @jax.jit
    def run_step(variables, adapters, state, inputs, targets):
        def compute_adapter_loss(adapters):
            logits = apply_layer(layer, features_fn(variables, adapters, inputs))
            return compute_loss(logits, targets)

        updates, state = optimizer.update(jax.grad(compute_adapter_loss)(adapters), state, adapters)
        return optax.apply_updates(adapters, updates), state

    state = optimizer.init(adapters)
    for _ in range(ADAPTER_EPOCHS):
        for indices in rng.permutation(len(labels["train"])).reshape(-1, BATCH_SIZE):
            batch = (activations["train"][indices], labels["train"][indices])
            adapters, state = jax.block_until_ready(run_step(variables, adapters, state, *batch))
    adapted_fn = functools.partial(features_fn, variables, adapters)
    adapted = {name: map_batches(adapted_fn, array) for name, array in activations.items()}
    return measure_ridge(adapted, labels)


def compare_methods(directory: Path) -> dict[str, float]:
    """Returns the test error of each method on the dataset in `directory`/images."""
    _, dataset = plan_transfer(directory / "images", directory / "run", image_size=IMAGE_SIZE)
    model = load_model(directory / "run" / "pretrained")
    extract_fn = jax.jit(functools.partial(extract_features, model))
    extract_fn = functools.partial(extract_fn, jax.device_put(model.predictor))
    features, activations, labels = {}, {}, {}
    for name, split in [("train", dataset.train), ("test", dataset.test)]:
        (batch,) = split.batches(np.arange(len(split))[None], workers=0)
        features[name], activations[name] = map_batches(extract_fn, batch.images)
        labels[name] = batch.labels
    factorized_head = hopejax.HopeDense(CLASS_COUNT, HEAD_RANK)
    return {
        "ridge regression": measure_ridge(features, labels),
        "linear head": measure_head(nn.Dense(CLASS_COUNT), False, features, labels),
        "LIN head": measure_head(factorized_head, False, features, labels),
        "HOPE head": measure_head(factorized_head, True, features, labels),
        "unconstrained adapters": measure_adapters(model, False, features, activations, labels),
        "orthonormal adapters": measure_adapters(model, True, features, activations, labels),
    }
