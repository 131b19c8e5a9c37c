"""The kernels that `--compile` makes of dropout on a GPU, built here without one."""

import runpy
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from yolov8_uq.model.dropout import KINDS

triton = pytest.importorskip("triton", reason="only CUDA builds of torch have Triton")

H100 = {
    "cc": 90,
    "major": 9,
    "multi_processor_count": 132,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
}


def inductor_kernels(function):
    """The source of each Triton kernel for `function` of one feature map on an H100."""
    from torch._inductor.debug import DebugContext
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.replace_random import replace_random_passes
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    with (mode := FakeTensorMode()):
        features = torch.empty(2, 16, 8, 8, device="cuda:0", dtype=torch.bfloat16)
    traced = make_fx(function, select_decomp_table(), tracing_mode="fake")(features)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        replace_random_passes(traced)
        graph = GraphLowering(traced, [features])
        with V.set_graph_handler(graph):
            graph.run(features)
            graph.codegen()
    return list(graph.wrapper_code.src_to_kernel)


@pytest.fixture
def imagined_h100(tmp_path, monkeypatch):
    from torch._inductor.runtime.hints import DeviceProperties

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    without_tuning = dict.fromkeys(
        ("pointwise", "reduction", "persistent_reduction"),
        lambda **options: lambda kernel: (kernel, options["triton_meta"]),
    )
    with (
        mock.patch.object(
            DeviceProperties, "create", return_value=DeviceProperties("cuda", 0, **H100)
        ),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value=""),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        mock.patch.multiple("torch._inductor.runtime.triton_heuristics", **without_tuning),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
    ):
        yield


@pytest.mark.skipif(torch.__version__ < "2.14", reason="uses the insides of Inductor 2.14")
@pytest.mark.parametrize("kind", KINDS)
def test_dropout_compiles_for_a_gpu(kind, imagined_h100, tmp_path):
    from triton.backends.compiler import GPUTarget

    sources = inductor_kernels(lambda features: KINDS[kind](0.3)(features))
    assert sources
    for number, source in enumerate(sources):
        file = tmp_path / f"kernel{number}.py"  # Triton reads a kernel's source from its file.
        file.write_text(source.replace("Placeholder.", ""))
        kernel, meta = runpy.run_path(str(file))["KERNEL_NAME"]
        blocks = {name: 16 for name in kernel.arg_names if name.endswith("BLOCK")}
        program = triton.compiler.ASTSource(kernel, meta["signature"], meta["constants"] | blocks)
        assert triton.compile(program, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
