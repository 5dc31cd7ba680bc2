"""A two-layer model, built in a minute on a CPU. It knows a tool call's form, and no more."""

import random
from typing import Any

import torch
from doors import COLOURS, Doors
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM
from trl.chat_template_utils import qwen2_5_chat_template

PROMPT = "Find the prize. "


def _transcript(tokenizer: Any, rng: random.Random) -> str:
    """The door that it opens has nothing to do with the prize."""
    game, colour = Doors(), rng.choice(COLOURS)
    call = {"type": "function", "function": {"name": "open_door", "arguments": {"colour": colour}}}
    messages = [
        {"role": "user", "content": PROMPT + game.reset(rng.randrange(1000))},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": game.open_door(colour)},
        {"role": "assistant", "content": "Done."},
    ]
    return tokenizer.apply_chat_template(messages, tools=[game.open_door], tokenize=False)


def _tokenizer(texts: list[str]) -> Any:
    pieces = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces.train_from_iterator(texts, 600, special_tokens=special, show_progress=False)
    pieces.add_tokens(["<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=qwen2_5_chat_template,
    )


def build(steps: int = 200) -> tuple[Any, Any]:
    rng, untrained = random.Random(0), _tokenizer([""])
    torch.manual_seed(0)
    texts = [_transcript(untrained, rng) for _ in range(256)]
    tokenizer = _tokenizer(texts)
    config = Qwen2Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = Qwen2ForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(steps):
        batch = tokenizer(rng.sample(texts, 4), return_tensors="pt", padding=True)
        model(input_ids=batch.input_ids, labels=batch.input_ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return model, tokenizer
