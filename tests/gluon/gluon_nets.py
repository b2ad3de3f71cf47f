"""Nets for the tests. Each builder in HEALTHY returns (net, loss_fn, batch)."""

import itertools

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn

IS_LAST_RELEASE = mx.__version__ == "1.9.1"
HAS_MKLDNN = mx.runtime.Features().is_enabled("MKLDNN")
CLASSES = 5
HEALTHY = {}
_NUMBERS = itertools.count()


def healthy(build):
    HEALTHY[build.__name__] = build
    return build


def chain(*layers, ctx=None, **hybridize):
    net = nn.HybridSequential() if all(isinstance(each, nn.HybridBlock) for each in layers) else nn.Sequential()
    net.add(*layers)
    net.initialize(mx.init.Xavier(), ctx=ctx)
    if hybridize:
        net.hybridize(**hybridize)
    return net


def samples(*shape):
    return nd.random.normal(shape=shape), nd.arange(shape[0]) % CLASSES


def cross_entropy(net, batch):
    return -nd.pick(nd.log_softmax(net(batch[0])), batch[1])


def classifier(*layers, shape=(12, 6), **hybridize):
    return chain(*layers, nn.Dense(CLASSES), **hybridize), cross_entropy, samples(*shape)


class Scaled(autograd.Function):
    """A faulty kernel: the identity, with its gradient scaled. `everywhere` includes float64."""

    def __init__(self, factor, everywhere=False):
        super().__init__()
        self.factor, self.everywhere = factor, everywhere

    def forward(self, x):
        return x * 1

    def backward(self, gradient):
        return gradient * (self.factor if self.everywhere or gradient.dtype != np.float64 else 1)


class Fault(nn.Block):
    def __init__(self, factor=1.0, everywhere=False):
        super().__init__(prefix="fault_")
        self.factor, self.everywhere = factor, everywhere

    def forward(self, x):
        return Scaled(self.factor, self.everywhere)(x)


def faulty(factor=1.0, everywhere=False, ctx=None):
    """low_weight and low_bias are behind the fault; top_weight and top_bias are not."""
    layers = nn.Dense(7, "tanh", prefix="low_"), Fault(factor, everywhere), nn.Dense(CLASSES, prefix="top_")
    return chain(*layers, ctx=ctx), cross_entropy, samples(12, 6)


def function(forward, backward):
    """An autograd.Function of one input. `backward` takes the incoming gradient and that input."""

    class Kernel(autograd.Function):
        def forward(self, x):
            self.x = x
            return forward(x)

        def backward(self, gradient):
            return backward(gradient, self.x)

    return nn.Lambda(lambda x: Kernel()(x))


def custom(forward, backward, need_top_grad=True):
    """A CustomOp of one input, which writes its own buffers: `forward(out, x)` and `backward(out, gradient, x)`."""

    class Kernel(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            forward(out_data[0], in_data[0])

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            backward(in_grad[0], out_grad[0], in_data[0])

    class Properties(mx.operator.CustomOpProp):
        def __init__(self):
            super().__init__(need_top_grad)

        def create_operator(self, ctx, shapes, dtypes):
            return Kernel()

    mx.operator.register(name := f"kernel{next(_NUMBERS)}")(Properties)
    return nn.HybridLambda(lambda F, x: F.Custom(x, op_type=name))


def around(layer, **hybridize):
    """low_weight and low_bias are behind the layer."""
    return classifier(nn.Dense(8, prefix="low_"), layer, **hybridize)


def convolutional(**hybridize):
    layers = nn.Conv2D(4, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D(), nn.Dropout(0.3)
    return classifier(*layers, shape=(6, 2, 8, 8), **hybridize)


HEALTHY["convolutional"] = convolutional
HEALTHY["convolutional_hybridized"] = lambda: convolutional(active=True)
HEALTHY["convolutional_static"] = lambda: convolutional(static_alloc=True, static_shape=True)


@healthy
def mostly_blank_images():
    """Max pooling meets ties everywhere, and ReLU sits on its kink."""
    net, loss_fn, (x, y) = classifier(nn.Conv2D(3, 3, activation="relu"), nn.MaxPool2D(), shape=(6, 1, 10, 10))
    return net, loss_fn, (x * (x > 1.5), y)


@healthy
def saturated():
    net, loss_fn, (x, y) = classifier(nn.Dense(4, "tanh"), nn.Dense(4, "sigmoid"))
    return net, loss_fn, (x.sign() * 3000 + x, y)


@healthy
def confident_and_right():
    net, x = chain(nn.Dense(CLASSES)), nd.random.normal(shape=(3, 6)) * 60
    return net, cross_entropy, (x, net(x).argmax(axis=1))


@healthy
def normalisations_without_float64():
    lrn = nn.HybridLambda(lambda F, x: F.LRN(x, nsize=3))
    return classifier(nn.Conv2D(4, 3), nn.InstanceNorm(scale=True), lrn, shape=(4, 2, 6, 6))


@healthy
def odd_activations():
    layers = [nn.GELU(), nn.PReLU(), nn.ELU(), nn.Swish(), nn.LeakyReLU(0.1), nn.LayerNorm()]
    return classifier(*(each for layer in layers for each in (nn.Dense(6), layer)))


def recurrent(layer, **hybridize):
    return classifier(nn.Dense(4, flatten=False), layer, nn.Dropout(0.3), shape=(3, 5, 4), **hybridize)


HEALTHY["lstm"] = lambda: recurrent(rnn.LSTM(4, 2, layout="NTC", input_size=4))
HEALTHY["lstm_hybridized"] = lambda: recurrent(rnn.LSTM(4, 2, layout="NTC", input_size=4), active=True)
HEALTHY["lstm_with_inner_dropout"] = lambda: recurrent(rnn.LSTM(4, 2, layout="NTC", dropout=0.4))
HEALTHY["bidirectional_lstm"] = lambda: recurrent(rnn.LSTM(4, bidirectional=True, layout="NTC"))
HEALTHY["gru"] = lambda: recurrent(rnn.GRU(4, layout="NTC"))
HEALTHY["tanh_rnn"] = lambda: recurrent(rnn.RNN(4, activation="tanh", layout="NTC"))


@healthy
def zoneout_cell():
    cell = rnn.ZoneoutCell(rnn.LSTMCell(4), zoneout_outputs=0.3, zoneout_states=0.3)
    cell.initialize()
    return cell, lambda net, x: net.unroll(4, x, merge_outputs=True)[0].square().sum(), samples(3, 4, 2)[0]


@healthy
def hybridized_cell():
    cell = rnn.GRUCell(4)
    cell.initialize()
    cell.hybridize()
    return cell, lambda net, x: net.unroll(4, x, merge_outputs=True)[0].square().sum(), samples(3, 4, 2)[0]


class Scan(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.step = nn.Dense(4, "tanh", in_units=4)

    def hybrid_forward(self, F, x):
        first = F.zeros_like(F.sum(x, axis=1))
        return F.contrib.foreach(lambda row, h: [self.step(row + h)] * 2, F.swapaxes(x, 0, 1), first)[1]


HEALTHY["foreach"] = lambda: classifier(Scan(), shape=(3, 5, 4), active=True)


def noisy(F, x):
    return x + F.random.normal_like(x) * F.exp(0.1 * x) + F.random.uniform(shape=(12, 4))


HEALTHY["sampled_noise"] = lambda: classifier(nn.Dense(4), nn.HybridLambda(noisy))
HEALTHY["sampled_noise_hybridized"] = lambda: classifier(nn.Dense(4), nn.HybridLambda(noisy), active=True)


def straight_through(F, x):
    return x + F.BlockGrad(F.round(x) - x)


HEALTHY["straight_through"] = lambda: classifier(nn.Dense(4), nn.HybridLambda(straight_through), active=True)


@healthy
def detached_and_paused_targets():
    def loss_fn(net, batch):
        with autograd.pause():
            target = net(batch[0] * 2)
        out = net(batch[0])
        return (out - target).square().sum(axis=1) + (out * out.detach()).mean(axis=1) * out.max().asscalar()

    net, _, batch = classifier(nn.Dense(4, "tanh"))
    return net, loss_fn, batch


@healthy
def views_and_indexing():
    def loss_fn(net, batch):
        out = net(batch["x"])
        top = nd.topk(out, k=2, ret_typ="value").sum() + out[0].reshape(-1, 1)[1:3].square().sum()
        return top + out[:, 1].sum() + out[[0, 2]].tanh().sum() + net[0].weight.data()[1].square().sum(), "extra"

    net, _, (x, _) = classifier(nn.Dense(4, "tanh"))
    return net, loss_fn, {"x": x}


@healthy
def closure_over_a_live_layer():
    layer = nn.Dense(6, "tanh")
    return classifier(layer, nn.Lambda(lambda x: layer(x)))


@healthy
def frozen_backbone_and_accumulation():
    net, loss_fn, batch = classifier(nn.Dense(4, "tanh"), nn.Dense(4, "tanh"))
    net.collect_params().setattr("grad_req", "add")
    net[0].collect_params().setattr("grad_req", "null")
    return net, loss_fn, batch


@healthy
def unused_head():
    net, _, batch = classifier(nn.Dense(CLASSES))
    net(batch[0])
    return net, lambda net, batch: cross_entropy(net[0], batch), batch


@healthy
def sparse_gradient():
    net, loss_fn, (_, y) = classifier(nn.Embedding(50, 3, sparse_grad=True), active=True)
    return net, loss_fn, (nd.random.randint(0, 50, (12, 3)).astype("float32"), y)


@healthy
def sparse_input():
    def loss_fn(net, batch):
        return nd.sparse.dot(batch, net[0].weight.data()).tanh()

    return chain(nn.Embedding(6, 3, sparse_grad=True)), loss_fn, samples(4, 6)[0].relu().tostype("csr")


@healthy
def two_contexts():
    contexts = [mx.cpu(0), mx.cpu(1)]

    def loss_fn(net, batch):
        parts = zip(*(gluon.utils.split_and_load(each, contexts) for each in batch), strict=True)
        return nd.add_n(*(cross_entropy(net, part).as_in_context(contexts[0]) for part in parts))

    return chain(nn.Dense(4, "tanh"), nn.Dropout(0.2), nn.Dense(CLASSES), ctx=contexts), loss_fn, samples(12, 6)


class Gain(nn.HybridBlock):
    """MXNet has no float16 Dense on the CPU."""

    def __init__(self, width=CLASSES, **kwargs):
        super().__init__(**kwargs)
        self.weight = self.params.get("weight", shape=(1, width), init=mx.init.Normal(1))

    def hybrid_forward(self, F, x, weight):
        return F.tanh(F.broadcast_mul(x, weight))


@healthy
def float16():
    net, (x, y) = chain(Gain(), Gain()), samples(12, CLASSES)
    net.cast("float16")
    return net, lambda net, b: cross_entropy(lambda x: net(x).astype("float32"), b), (x.astype("float16"), y)


class Softsign(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        x = in_data[0].asnumpy()
        self.assign(out_data[0], req[0], nd.array(x / (1 + abs(x))))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] / (1 + in_data[0].abs()) ** 2)


@mx.operator.register("test_softsign")
class SoftsignProp(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Softsign()


@healthy
def custom_operator():
    return classifier(nn.Dense(4), nn.HybridLambda(lambda F, x: F.Custom(x, op_type="test_softsign")), active=True)


class Float32Dropout(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.mask = nd.array(np.random.rand(*in_data[0].shape) > 0.3)
        self.assign(out_data[0], req[0], in_data[0] * self.mask)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * self.mask)


@mx.operator.register("test_dropout")
class Float32DropoutProp(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Float32Dropout()


@healthy
def custom_operator_that_draws():
    return classifier(nn.Dense(4), nn.HybridLambda(lambda F, x: F.Custom(x, op_type="test_dropout")), active=True)


class ReadsFloat32(autograd.Function):
    """Like a C kernel that is handed a raw pointer."""

    def forward(self, x):
        read = x.asnumpy().ravel().view(np.float32)[: x.size]
        return nd.array(np.nan_to_num(read).clip(-9, 9).reshape(x.shape), dtype=x.dtype)

    def backward(self, gradient):
        return gradient


HEALTHY["function_that_assumes_float32"] = lambda: classifier(nn.Dense(4), nn.Lambda(lambda x: ReadsFloat32()(x)))


class OwnDropout(autograd.Function):
    def forward(self, x):
        self.mask = nd.array(np.random.rand(*x.shape) > 0.5) * (nd.random.uniform(shape=x.shape) > 0.2)
        return x * self.mask

    def backward(self, gradient):
        return gradient * self.mask


HEALTHY["function_that_draws"] = lambda: classifier(nn.Dense(4), nn.Lambda(lambda x: OwnDropout()(x)))


@healthy
def gradient_penalty():
    def loss_fn(net, batch):
        x = batch[0].copy()
        x.attach_grad()
        out = net(x)
        slope = autograd.grad(out, [x], create_graph=True)[0]
        return out.square().sum() + slope.square().sum()

    return chain(nn.Dense(3), nn.HybridLambda("sin"), nn.Dense(1)), loss_fn, samples(4, CLASSES)


@healthy
def imported_symbol():
    source, loss_fn, batch = convolutional(active=True)
    source(batch[0])
    source.export("model")
    return nn.SymbolBlock.imports("model-symbol.json", "data", "model-0000.params"), loss_fn, batch
