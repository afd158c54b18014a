import pytest
import torch

from workbench import gnn
from workbench.gnn.layers.engine import Policy
from workbench.gnn.rewriting import optimize_with


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def messy_edges():
    """Directed, with duplicates, repeated self-loops, a hub, and isolated nodes at the end."""

    def make(nodes=40, edges=150):
        random = torch.randint(nodes - 3, (2, edges))
        hub = torch.stack([torch.arange(nodes - 3), torch.zeros(nodes - 3, dtype=torch.long)])
        return torch.cat([random, random[:, :9], torch.tensor([[1, 1, 2], [1, 1, 2]]), hub], dim=1)

    return make


def _results(model, call, tracked):
    torch.manual_seed(1)
    out = call(model)
    wanted = [tensor for tensor in (*model.parameters(), *tracked) if tensor.requires_grad]
    probe = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    grads = torch.autograd.grad(out, wanted, probe, allow_unused=True, materialize_grads=True)
    torch.manual_seed(1)
    with torch.no_grad():
        return [out, call(model), *(grad.to_dense() for grad in grads)]


@pytest.fixture
def assert_matches():
    """The one oracle check: outputs and all gradients against the library, for every composition."""

    def check(model, call, tracked=(), rtol=1e-4, rewritten=True):
        for parameter in model.parameters():
            if parameter.dim() == 1:  # biases start at zero, which would hide a misplaced one
                torch.nn.init.uniform_(parameter, 0.2, 1)
        fast = gnn.optimize(model)
        others = [optimize_with(model, Policy(kernels=False))]
        actual = [_results(fast, call, tracked)]
        report = gnn.explain(fast)
        assert report.rewritten.all() == rewritten, report.reason.tolist()
        if len(report) == 1:
            names = report.candidates[0]
            others += [
                optimize_with(model, Policy(k, composition=name)) for name in names for k in (True, False)
            ]
        actual += [_results(other, call, tracked) for other in others]
        expected = _results(model, call, tracked)
        for results in actual:
            for got, wanted in zip(results, expected, strict=True):
                # The floor is for gradients that are zero in exact arithmetic.
                scale = max(float(wanted.detach().nan_to_num().abs().max()), 0.1) if wanted.numel() else 1
                torch.testing.assert_close(got, wanted, rtol=0, atol=rtol * scale, equal_nan=True)
                assert got.is_contiguous() or not wanted.is_contiguous()  # or `view` would fail on ours alone
        return report

    return check
