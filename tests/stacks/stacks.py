"""Small jobs on real training libraries. Each takes `middle`, a function to put inside its model, and a `Watcher`."""

import contextlib
import os
from functools import partial

import torch
import transformers
from gradwatch.integrations.transformers import GradWatchCallback
from torch import nn

import gradwatch

os.environ.setdefault("KERAS_BACKEND", "torch")
STACKS = {}
WORDS = [f"w{index}" for index in range(28)]
SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}


class Watcher:
    """Attaches gradwatch in the way that a stack needs, or without options not at all."""

    def __init__(self, **options):
        self.options, self.result = options, None

    def callbacks(self, kind=GradWatchCallback):
        self.result = kind(**self.options) if self.options else None
        return [self.result] if self.options else []

    def watch(self, model, optimizers):
        self.result = gradwatch.watch(model, optimizers, **self.options) if self.options else None
        return self.result or contextlib.nullcontext()


def stack(job):
    STACKS[job.__name__] = job
    return job


def after(module, middle):
    module.register_forward_hook(lambda module, inputs, output: middle(output))


def tokenizer():
    import tokenizers

    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<s>", "<unk>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", bos_token="<s>"
    )


def texts(count=24):
    return [" " + " ".join(WORDS[index] for index in torch.randint(28, (4 + row % 4,))) for row in range(count)]


def llama(middle):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
    after(model.model.layers[1].input_layernorm, middle)
    return model


def settings(kind=transformers.TrainingArguments, **more):
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    return kind("output", max_steps=4, per_device_train_batch_size=4, learning_rate=1e-2, **quiet, **more)


def with_trainer(model, watcher, trainer=transformers.Trainer, **more):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, 32, (32, 8))]
    trainer(model, settings(**more), train_dataset=rows, callbacks=watcher.callbacks()).train()
    return model


@stack
def trainer_with_its_own_loss(middle, watcher):
    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            labels = inputs.pop("labels")
            return nn.functional.cross_entropy(middle(model(**inputs).logits).mT, labels, label_smoothing=0.1)

    return with_trainer(llama(lambda x: x), watcher, Trainer)


@stack
def trl_sft(middle, watcher):
    import datasets
    import trl

    model, data = llama(middle), datasets.Dataset.from_dict({"text": texts()})
    arguments = settings(trl.SFTConfig, bf16=False, gradient_accumulation_steps=2)
    trl.SFTTrainer(
        model, arguments, train_dataset=data, processing_class=tokenizer(), callbacks=watcher.callbacks()
    ).train()
    return model


@stack
def trl_dpo(middle, watcher):
    import datasets
    import trl

    model, teacher = llama(middle), llama(lambda x: x)
    data = datasets.Dataset.from_dict({key: texts() for key in ("prompt", "chosen", "rejected")})
    given = {"train_dataset": data, "processing_class": tokenizer(), "callbacks": watcher.callbacks()}
    trl.DPOTrainer(model, teacher, settings(trl.DPOConfig, bf16=False), **given).train()
    return model


def adapters(dora, reentrant, middle, watcher):
    import peft

    model = peft.get_peft_model(
        llama(middle), peft.LoraConfig(r=2, lora_dropout=0.1, use_dora=dora, task_type="CAUSAL_LM")
    )
    model.enable_input_require_grads()
    return with_trainer(
        model, watcher, gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": reentrant}
    )


for dora in (False, True):
    for reentrant in (False, True):
        STACKS[f"peft_{'dora' if dora else 'lora'}{'_reentrant' * reentrant}"] = partial(adapters, dora, reentrant)


def experts(config, middle, watcher):
    model = transformers.AutoModelForCausalLM.from_config(config)
    after(model.model.norm, middle)
    return with_trainer(model, watcher)


@stack
def mixtral(*arguments):
    return experts(transformers.MixtralConfig(**SMALL, num_local_experts=4, output_router_logits=True), *arguments)


@stack
def qwen_moe(*arguments):
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    return experts(transformers.Qwen2MoeConfig(**SMALL, **sizes, num_experts=4, num_experts_per_tok=2), *arguments)


@stack
def cached_contrastive_loss(middle, watcher):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    transformers.BertModel(transformers.BertConfig(**SMALL), add_pooling_layer=False).save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")
    model = st.SentenceTransformer("encoder", device="cpu")
    after(next(each for each in model.modules() if type(each).__name__ == "BertEmbeddings"), middle)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("pooler" not in name)
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    data = datasets.Dataset.from_dict({"anchor": texts(), "positive": texts()})
    arguments = settings(st.SentenceTransformerTrainingArguments)
    st.SentenceTransformerTrainer(model, arguments, data, loss=loss, callbacks=watcher.callbacks()).train()
    return model


@stack
def ppo(middle, watcher):
    import stable_baselines3

    agent = stable_baselines3.PPO(
        "MlpPolicy", "CartPole-v1", n_steps=32, batch_size=16, n_epochs=2, seed=0, device="cpu"
    )
    after(agent.policy.mlp_extractor.policy_net[0], middle)
    with watcher.watch(agent.policy, agent.policy.optimizer):
        agent.learn(64)
    return agent.policy


@stack
def sac(middle, watcher):
    import stable_baselines3

    agent = stable_baselines3.SAC(
        "MlpPolicy", "Pendulum-v1", learning_starts=16, batch_size=16, buffer_size=99, seed=0, device="cpu"
    )
    after(agent.actor.latent_pi[0], middle)
    with watcher.watch(agent.policy, [agent.ent_coef_optimizer, agent.critic.optimizer, agent.actor.optimizer]):
        agent.learn(24)
    return agent.policy


@stack
def opacus(middle, watcher):
    from opacus import PrivacyEngine

    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1))
    after(model[1], middle)
    given = {
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "data_loader": torch.utils.data.DataLoader(torch.randn(64, 8), 16),
    }
    model, optimizer, data = PrivacyEngine().make_private(
        module=model, noise_multiplier=1.0, max_grad_norm=1.0, **given
    )
    with watcher.watch(model, optimizer):
        for x in data:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return model


@stack
def gan(middle, watcher):
    generator = nn.Sequential(
        nn.ConvTranspose2d(4, 8, 4, bias=False), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 1, 1)
    )
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(1, 8, 3)), nn.LeakyReLU(0.2, True), nn.Flatten(), nn.Linear(32, 1)
    )
    after(generator[0], middle)
    both, loss = nn.ModuleDict({"generator": generator, "critic": critic}), nn.BCEWithLogitsLoss()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
    with watcher.watch(both, optimizers):
        for real in torch.randn(8, 16, 1, 4, 4):
            critic.zero_grad()
            loss(critic(real), torch.ones(16, 1)).backward()
            fake = generator(torch.randn(16, 4, 1, 1))
            loss(critic(fake.detach()), torch.zeros(16, 1)).backward()
            optimizers[0].step()
            generator.zero_grad()
            loss(critic(fake), torch.ones(16, 1)).backward()
            optimizers[1].step()
    return both


@stack
def diffusers_unet(middle, watcher):
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = diffusers.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=2, **blocks)
    after(model.conv_in, middle)
    optimizer, schedule = torch.optim.AdamW(model.parameters()), diffusers.DDPMScheduler()
    with watcher.watch(model, optimizer):
        for images, noise in torch.randn(3, 2, 4, 3, 8, 8):
            times = torch.randint(1000, (4,))
            nn.functional.mse_loss(model(schedule.add_noise(images, noise, times), times).sample, noise).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


@stack
def keras_fit(middle, watcher):
    import keras
    from gradwatch.integrations.keras import GradWatchCallback

    keras.utils.set_random_seed(0)
    layers = keras.layers
    own = layers.Lambda(lambda x: middle(x), output_shape=lambda shape: shape)
    inner = [
        layers.Conv1D(8, 3, use_bias=False),
        own,
        layers.BatchNormalization(),
        layers.Dropout(0.2),
        layers.GRU(8),
        layers.Dense(3),
    ]
    model = keras.Sequential([keras.Input((6, 4)), *inner])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    x, y = torch.randn(64, 6, 4).numpy(), torch.randint(3, (64,)).numpy()
    model.fit(x, y, batch_size=16, verbose=0, callbacks=watcher.callbacks(GradWatchCallback))
    return model
