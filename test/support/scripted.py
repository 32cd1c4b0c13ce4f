"""A checkpoint that says what it is told to, to stand in for a model that is clever with tools."""

import json
from pathlib import Path

import tokenizers
import torch

from support.checkpoints import random_model, save_byte_tokenizer

WIDTH = 288  # a dimension for each token
EOS = 1

# As strict as Qwen3.5's about system messages, and with its format for calls.
TEMPLATE = """\
{%- if tools %}<s>system
To use one of these, write <tool_call><function=NAME><parameter=KEY>.
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}</s>{% endif %}
{%- for message in messages %}
{%- if message.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}{% endif %}
{{- '<s>' ~ message.role ~ '\\n' }}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}</s>{% endfor %}
{%- if add_generation_prompt %}<s>assistant
{% endif %}"""

# The model reads only the last token, so white space at the prompt's end tells it the turn.
CUE = """\
{%- if add_generation_prompt %}
{{- '\\f' if messages | selectattr('role', 'eq', 'tool') | list else '\\v' }}
{%- endif %}"""


def call(name, **arguments):
    """As TEMPLATE writes it."""
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def save_scripted(folder, first, after_result, template=TEMPLATE, context=262144):
    """It replies `first` until a chat has a tool's result, and then `after_result`.

    Each is a text, or a list of different texts, and every text is one token.
    """
    folder = Path(folder)
    sizes = {"vocab_size": WIDTH, "hidden_size": WIDTH, "intermediate_size": 32, "head_dim": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = random_model("llama", max_position_embeddings=context, **sizes)
    folder.mkdir(parents=True, exist_ok=True)
    save_byte_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    following = torch.full([WIDTH], EOS)
    for cue, reply in (("\v", first), ("\f", after_result)):
        texts = [reply] if isinstance(reply, str) else reply
        tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in texts])
        chain = [ord(cue), *map(tokenizer.token_to_id, texts)]
        following[chain[:-1]] = torch.tensor(chain[1:])
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, tensor in model.state_dict().items():
        tensor.data.fill_(1.0 if "norm" in name else 0.0)
    model.model.embed_tokens.weight.data.copy_(torch.eye(WIDTH))
    model.lm_head.weight.data.copy_(4 * torch.eye(WIDTH)[following].T)
    model.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template + CUE)
    return folder
