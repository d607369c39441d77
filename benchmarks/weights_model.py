"""The model that the benchmarks of the feed publish, and its training steps."""

import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"num_hidden_layers": 2, "vocab_size": 49152, "hidden_size": 72, "intermediate_size": 192}
TEXTS = [
    "The river rose in the night, and the town woke to water in every street.",
    "Seventeen plus twenty-five is forty-two, and half of that is twenty-one.",
    "Name a colour of the sky at dusk, and say why the evening light is so red.",
]


class Training:
    """float32 master weights under AdamW. `tiny` takes a small model with random weights."""

    def __init__(self, tiny):
        torch.manual_seed(0)
        torch.set_num_threads(1)
        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        if tiny:
            config = transformers.AutoConfig.from_pretrained(NAME, **TINY)
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        else:
            self.model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
        with torch.no_grad():
            # A checkpoint lies on bfloat16's grid, where small steps would change no weight at
            # all. Master weights in mid-run lie anywhere between its points.
            for each in self.model.parameters():
                spacing = torch.exp2(torch.log2(each.abs().clamp_min(1e-30)).floor() - 7)
                each += (torch.rand_like(each) - 0.5) * 0.999 * spacing
        self._optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0, fused=True)
        self._steps = 0

    def step(self, rate=1e-6):
        self._optimizer.param_groups[0]["lr"] = rate
        tokens = torch.tensor([self._tokenizer.encode(TEXTS[self._steps % len(TEXTS)])])
        self.model(tokens, labels=tokens).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._steps += 1
