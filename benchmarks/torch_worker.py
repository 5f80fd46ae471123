"""The PyTorch worker of compare.py, which times steps on one device-resident batch."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch_reference
from worker_protocol import parse_case, send_result, serve_rounds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def wait_for_result(_result: torch.Tensor) -> int:
    if DEVICE == "cpu":
        return 0
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated()


def capture_cuda_graphs(
    trainers: list[torch_reference.Trainer], *batch: torch.Tensor
) -> Callable[[], torch.Tensor]:
    """Captures the step of each of `trainers` as a CUDA graph on its own stream."""
    graphs = []
    for trainer in trainers:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):  # compiling and tuning cannot be captured
                trainer.step(*batch)
        with torch.cuda.graph(graph, stream=stream):
            loss = trainer.step(*batch)
        graphs.append((stream, graph, trainer))  # a graph does not keep its weights alive

    def replay_graphs() -> torch.Tensor:
        for stream, graph, _ in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        return loss

    return replay_graphs


def time_onnx_runtime(model: torch.nn.Module, images: torch.Tensor, case: dict[str, Any]) -> None:
    """Times the ONNX export of `model`, in ONNX Runtime's fastest layout and thread count."""
    import onnxruntime

    images, file = images.contiguous(), f"{case['temporary_directory']}/model.onnx"
    model = model.to(memory_format=torch.contiguous_format)
    torch.onnx.export(model, (images,), file, input_names=["images"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session, inputs = onnxruntime.InferenceSession(file, options), {"images": images.numpy()}
    name = f"onnxruntime {onnxruntime.__version__}"
    serve_rounds(lambda: session.run(None, inputs), wait_for_result, case, version=name)


def create_trainer(case: dict[str, Any]) -> torch_reference.Trainer:
    return torch_reference.Trainer(
        torch_reference.build_model(case["layers"], 3, case["image_size"]).to(DEVICE),
        learning_rate=case["learning_rate"],
        beta=case["beta"],
        bfloat16=case["dtype"] == "bfloat16",
        mode=case["mode"],
    )


def main() -> None:
    case = parse_case()
    torch.backends.cudnn.benchmark = True
    batch = case["batch_size"]
    image_size = case["image_size"]
    trainer = create_trainer(case)
    model = trainer.model
    images, labels = (
        torch.randn(batch, image_size, image_size, 3),
        torch.arange(batch) % case["classes"],
    )
    if case["task"] == "losses":
        torch.backends.cudnn.allow_tf32 = False
        stored = np.load(case["file"])
        torch_reference.load_kernels(model, [stored[name] for name in stored if name != "images"])
        images = torch.from_numpy(stored["images"])
    images, labels = images.to(DEVICE).permute(0, 3, 1, 2), labels.to(DEVICE)
    name = f"torch {torch.__version__}"
    if case["task"] == "losses":
        send_result(0, losses=[float(trainer.step(images, labels)) for _ in range(case["steps"])])
    elif case.get("onnx"):
        time_onnx_runtime(model.eval(), images, case)
    elif case["task"] == "predict":
        model.eval()
        serve_rounds(lambda: trainer.predict(images), wait_for_result, case, version=name)
    elif "graphs" in case:
        run_count = case["graphs"]
        trainers = [trainer, *(create_trainer(case) for _ in range(run_count - 1))]
        combined_case = case | {"batch_size": run_count * batch}
        serve_rounds(
            capture_cuda_graphs(trainers, images, labels),
            wait_for_result,
            combined_case,
            version=name,
        )
    else:
        serve_rounds(lambda: trainer.step(images, labels), wait_for_result, case, version=name)


if __name__ == "__main__":
    main()
