"""Loading distilgpt2 and cutting it into stages, for the examples that run it."""

import huggingface_hub as hub
import torch
import transformers
from torch import nn

NAME = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
TINY = {"n_layer": 4, "n_embd": 32, "n_head": 2, "initializer_range": 0.2}

# The head on the last stage is the embedding of the first.
TIED = [("embedding.weight", "head.weight")]


class Bytes:
    """The tokenizer for random weights: one token for each byte."""

    def encode(self, text):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")


def fetch():
    """Puts distilgpt2 in this host's cache. Gives the reason if it cannot."""
    try:
        if not all(isinstance(hub.try_to_load_from_cache(NAME, file), str) for file in FILES):
            # A download retries for a long time, so first ask once whether the hub answers.
            hub.get_hf_file_metadata(hub.hf_hub_url(NAME, FILES[0]), timeout=10)
            for file in FILES:
                hub.hf_hub_download(NAME, file)
    except Exception as error:  # the hub's errors have no common base
        return type(error).__name__
    return None


def load(comm, tiny=False):
    """The whole model and its tokenizer, the same on every rank. Dropout is off."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not tiny:
        # If one rank lacks the weights, none may use them.
        reasons = [reason for reason in comm.all_gather(fetch()) if reason]
        if not reasons:
            model = transformers.GPT2LMHeadModel.from_pretrained(NAME, local_files_only=True)
            tokenizer = transformers.GPT2Tokenizer.from_pretrained(NAME, local_files_only=True)
            return model.eval(), tokenizer
        if comm.rank == 0:
            print(f"Cannot download {NAME} ({reasons[0]}), so using random weights.", flush=True)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=256, **(TINY if tiny else {"n_layer": 6}))
    return transformers.GPT2LMHeadModel(config).eval(), Bytes()


class Part(nn.Module):
    """One stage's share of the model. The first takes tokens, and the last gives logits."""

    def __init__(self, model, stage, stages):
        super().__init__()
        body = model.transformer
        self.is_first, self.is_last = stage == 0, stage == stages - 1
        if self.is_first:
            self.embedding, self.positions = body.wte, body.wpe
        # Rounding up gives a spare block to an early stage, as the last one also has the head.
        start, stop = (-(-len(body.h) * edge // stages) for edge in (stage, stage + 1))
        self.blocks = nn.ModuleList(body.h[start:stop])
        if self.is_last:
            self.norm, self.head = body.ln_f, model.lm_head

    def forward(self, x):
        if self.is_first:
            x = self.embedding(x) + self.positions(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks:
            x = block(x)  # attention is causal, so padding on the right needs no mask
        return self.head(self.norm(x)) if self.is_last else x
