"""A tensor that leaves a checkpoint or a compiled region without its graph."""

import pytest
import torch
from loops import repeated
from torch import nn
from torch.utils.checkpoint import checkpoint

scopes = pytest.mark.parametrize("scope", ["step", "operators"])


class SharedKeys(nn.Module):
    """The second block reads the keys that the first has put aside."""

    def __init__(self, reentrant, put_aside=lambda keys: keys):
        super().__init__()
        self.stem, self.keys, self.head = (nn.Linear(8, 8) for _ in range(3))
        self._reentrant, self._put_aside = reentrant, put_aside

    def forward(self, x):
        shared = {}

        def first(x):
            keys = self.keys(x)
            shared["keys"] = self._put_aside(keys)
            return x + keys.tanh()

        hidden = checkpoint(first, self.stem(x), use_reentrant=self._reentrant)
        return (self.head(hidden) * shared["keys"]).square().mean()


def trained(model, scope):
    return repeated(model, lambda model, x: model(x), torch.randn(16, 8), 2, every_n_steps=1, scope=scope)


@scopes
def test_keys_shared_out_of_a_reentrant_checkpoint_are_an_alert(scope):
    alerts = trained(SharedKeys(reentrant=True), scope).alerts
    assert {alert.parameter for alert in alerts} == {"keys.weight", "keys.bias"}
    assert "carries no gradient" in alerts[0].message and "use_reentrant=False" in alerts[0].message


@scopes
@pytest.mark.parametrize(("reentrant", "put_aside"), [(False, lambda keys: keys), (True, torch.detach)])
def test_keys_that_keep_their_graph_or_are_detached_on_purpose_are_not(reentrant, put_aside, scope):
    assert not trained(SharedKeys(reentrant, put_aside), scope).alerts


@scopes
def test_an_output_that_only_compiled_code_detaches_is_an_alert(scope):
    def detaching(graph, _):
        return lambda *inputs: [each if index else each.detach() for index, each in enumerate(graph(*inputs))]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)
            self._both = torch.compile(lambda x: (self.left(x).tanh(), self.right(x).sin()), backend=detaching)

        def forward(self, x):
            return torch.mul(*self._both(x)).mean()

    torch.compiler.reset()
    assert {alert.parameter for alert in trained(Model(), scope).alerts} == {"left.weight", "left.bias"}


@scopes
def test_views_whose_base_compiled_code_has_detached_are_an_alert(scope):
    def detaching_the_base(graph, _):
        return lambda *inputs: [each.detach()[:].requires_grad_() for each in graph(*inputs)]

    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    first = torch.compile(lambda x: model[0](x).tanh(), backend=detaching_the_base)
    watch = repeated(
        model, lambda model, x: model[1](first(x)).mean(), torch.randn(16, 8), 2, every_n_steps=1, scope=scope
    )
    assert {alert.parameter for alert in watch.alerts} == {"0.weight", "0.bias"}
