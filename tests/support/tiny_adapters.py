"""LoRA adapters with random weights, written by PEFT itself."""

import peft
import torch
from tiny_models import load_oracle

from paddock.contract.requests import AdapterPart, Work
from paddock.models.adapters.adapter import Adapter

# Those that we refuse, and a Mamba layer's output, which PEFT does.
_LEFT_OUT = "kv_b_proj", "o_a_proj", "lm_head", "router", "mixer.out_proj", "mamba.out_proj"


def linear_layers(model):
    named = model.named_modules()
    names = [n for n, one in named if type(one) is torch.nn.Linear and not n.endswith(_LEFT_OUT)]
    return [name for name in names if ".head." not in name]  # of a tower, which nothing reads


def save_adapter(base, folder, seed=0, deviation=0.08, model=None, **settings):
    """Returns the model with it on."""
    model = model or load_oracle(base)
    usual = {"r": 6, "lora_alpha": 9, "target_modules": linear_layers(model)}
    tuned = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in tuned.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, deviation, generator=generator)
    tuned.save_pretrained(folder)
    return tuned.eval()


def send(engine, folder):
    """Returns its digest."""
    adapter = Adapter.open(folder)
    pairs = [pair.read() for pair in adapter.pairs]
    engine.take(Work(adapter_parts=[AdapterPart(adapter.digest, pairs)]))
    return adapter.digest
