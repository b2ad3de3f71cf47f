"""DeepSpeed on two ranks of its CPU accelerator: directly, and behind the Trainer, Accelerate and Lightning."""

import math
import os
import tempfile
from unittest import mock

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist
from jobs import STEPS, Speller, adam, job, loss_of, main, rows

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo needs no compiler


def config(stage, **more):
    buckets = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.3,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, **buckets},
        **more,
    }


def weights_of(model):
    return [getattr(each, "ds_tensor", each) for each in model.parameters()]


def direct(watched, settings, fault, **options):
    model = Speller(fault)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=adam(model.parameters()), config=settings)
    with watched(engine, optimizer, **options):
        for step in range(STEPS):
            for part in range(2):
                words, targets = rows(step, part, dist.get_rank())
                factor = math.nan if (fault, step) == ("nan", 2) else 1.0
                engine.backward(loss_of(engine(words), targets) * factor)
                if fault == "first part lost" and not part:
                    optimizer.grad_partitions_flat_buffer.zero_()
                engine.step()
    return weights_of(model)


@job("not gathered")
def stage1(watched, fault):
    module = deepspeed.runtime.zero.stage_1_and_2
    with mock.patch.object(module, "all_gather_dp_groups", mock.Mock() if fault else module.all_gather_dp_groups):
        return direct(watched, config(1), fault)


@job("kernel", "nan")
def stage2(watched, fault):
    return direct(watched, config(2, bf16={"enabled": True}), fault, every_n_steps=99 if fault == "nan" else 1)


@job("first part lost")
def stage3(watched, fault):
    return direct(watched, config(3), fault)


@job()
def overflowing(watched, fault):
    """The first step's gradients overflow, and the engine lowers its loss scale."""
    scaling = {"enabled": True, "initial_scale_power": 17, "hysteresis": 1}
    with mock.patch.object(type(deepspeed.get_accelerator()), "is_fp16_supported", lambda _: True):
        return direct(watched, config(2, fp16=scaling), fault)


@job()
def wide_accumulation(watched, fault):
    return direct(watched, config(1, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"}), fault)


@job()
def no_zero(watched, fault):
    return direct(watched, config(0, bf16={"enabled": True}), fault)


def as_deepspeed_job():
    """Accelerate takes a machine without accelerators for plain CPU ranks, unless it is told otherwise."""
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_USE_CPU="false")


@job("kernel")
def under_accelerate(watched, fault):
    import accelerate

    with as_deepspeed_job():
        accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(config(2)))
        model = Speller(fault)
        engine, optimizer = accelerator.prepare(model, adam(model.parameters()))
        with watched(engine, optimizer):
            for index in range(2 * STEPS):
                words, targets = rows(index, dist.get_rank())
                with accelerator.accumulate(engine):
                    accelerator.backward(loss_of(engine(words), targets))
                    optimizer.step()
    return weights_of(model)


class WithLoss(Speller):
    def forward(self, words, labels):
        return {"loss": loss_of(super().forward(words), labels)}


def examples():
    pairs = [pair for index in range(4 * STEPS) for pair in zip(*rows(index), strict=True)]
    return [{"words": words, "labels": targets} for words, targets in pairs]


@job("kernel")
def under_trainer(watched, fault):
    import transformers
    from gradwatch.integrations.transformers import GradWatchCallback

    with as_deepspeed_job(), tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": STEPS}
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "optim": "adamw_torch"}
        arguments = transformers.TrainingArguments(folder, deepspeed=config(3), max_grad_norm=0.3, **sizes, **quiet)
        model = WithLoss(fault)
        callbacks = watched.callbacks(GradWatchCallback)
        transformers.Trainer(model, arguments, train_dataset=examples(), callbacks=callbacks).train()
    return weights_of(model)


@job("kernel")
def under_lightning(watched, fault):
    import pytorch_lightning as pl
    from gradwatch.integrations.lightning import GradWatchCallback

    class Module(WithLoss, pl.LightningModule):
        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return adam(self.parameters())

    class OnCpus(pl.strategies.DeepSpeedStrategy):
        @property
        def root_device(self):
            return torch.device("cpu", self.local_rank)

        def setup_environment(self):
            """Its own refuses all but CUDA."""
            with mock.patch.object(pl.strategies.deepspeed, "_validate_device_index_selection"):
                pl.strategies.DDPStrategy.setup_environment(self)

    settings = {key: value for key, value in config(2).items() if key != "gradient_accumulation_steps"}
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=OnCpus(config=settings, process_group_backend="gloo"),
        accumulate_grad_batches=2,
        max_steps=STEPS,
        callbacks=watched.callbacks(GradWatchCallback),
        logger=False,
        **quiet,
    )
    trainer.fit(model := Module(fault), torch.utils.data.DataLoader(examples(), 4))
    return weights_of(model)


if __name__ == "__main__":
    main()
