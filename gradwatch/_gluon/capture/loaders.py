"""Where each `DataLoader` is in its epoch, which MXNet keeps private."""

from types import GeneratorType

from mxnet.gluon.data import dataloader

from gradwatch._core.batches import Epoch
from gradwatch._core.instances import instances_of, length_of


def open_epochs() -> set[Epoch]:
    with_workers = instances_of(dataloader._MultiWorkerIter)
    epochs = {Epoch((id(each), vars(each).get("_rcvd_idx")), length_of(each)) for each in with_workers}
    for generator in instances_of(GeneratorType):
        frame = generator.gi_frame
        if frame and frame.f_globals is vars(dataloader) and frame.f_code.co_name == "same_process_iter":
            variables = frame.f_locals
            epochs.add(Epoch((id(generator), repr(variables.get("batch"))), length_of(variables["self"])))
    return epochs
