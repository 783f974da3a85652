"""Small random checkpoints, written by transformers itself."""

import json
import shutil

import tokenizers
import torch
import transformers

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 421
END = 2
# Multiples of nothing, so that every padded edge is exercised.
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
}
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

PROSE = """\
The harbour at the mouth of the river was built in three stages over about two hundred years. The \
first wall was little more than a heap of stones, thrown up by fishermen who wanted somewhere to \
leave their boats in winter. It lasted until a storm carried most of it away in a single night. \
The second wall was paid for by the merchants of the town, who had begun to send wool and grain \
along the coast, and who were tired of watching their cargoes wait for the tide.

Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. The gas is \
trapped by gluten, a stretchy network of proteins that forms when the dough is kneaded. A cold \
kitchen slows the yeast down, which is not always a bad thing: a loaf that takes all night to rise \
usually has more flavour than one that is ready in an hour. In the oven the bubbles expand, the \
starch sets, and the crust turns brown.

She had not meant to stay so long. The train was due at six, and it was already half past five \
when she noticed the clock above the door. "You could always take the next one," her brother said, \
without looking up from his newspaper. There was no next one, as he knew perfectly well, and so \
she put down her bag, took off her coat again, and asked him what there was for supper.

A computer does not store an image as an image. It keeps a long list of numbers, three for each \
point, that say how much red, green and blue light the screen should give off there. Since \
neighbouring points tend to be alike, the list can be made much shorter without any visible loss, \
and this is why a photograph can be sent across the world in less than a second.
"""


def save_tiny_model(folder, dtype=torch.bfloat16, shard_size="1GB", **changes):
    settings = SIZES | {
        "max_position_embeddings": 8192,
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": END,
    }
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings | changes))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_byte_level_tokenizer(folder)
    return folder


def save_byte_level_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 3,  # as in real models, the last ids have no spelling
        special_tokens=SPECIAL,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def copy_model(source, target, **config_changes):
    shutil.copytree(source, target, dirs_exist_ok=True)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | config_changes))
    return target


def auto_class(config):
    if config.model_type == "mistral4":  # which is listed only within a model that sees
        transformers.AutoModelForCausalLM.register(
            type(config), transformers.Mistral4ForCausalLM, True
        )
    sees = getattr(config, "vision_config", None) is not None
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def load_oracle(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def oracle_logprobs(folder, tokens):
    """Every position's log-probabilities, by float32 transformers."""
    with torch.no_grad():
        return (
            load_oracle(folder)(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
        )


@torch.no_grad()
def oracle_scores(oracle, prompt, tokens):
    """With LongRoPE, a position's logits depend on how long the sequence is by then."""
    whole = torch.tensor([[*prompt, *tokens[:-1]]])
    logits = oracle(whole, use_cache=False).logits[0]
    if oracle.config.model_type == "phi3":
        short = oracle.config.original_max_position_embeddings
        logits[:short] = oracle(whole[:, :short], use_cache=False).logits[0]
    return logits[len(prompt) - 1 :].log_softmax(-1)[range(len(tokens)), tokens].numpy()
