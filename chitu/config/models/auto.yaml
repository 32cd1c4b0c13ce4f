# Any supported checkpoint: `models=auto models.ckpt_dir=<folder or Hub id>`.
# The other files in this folder are presets, and have the same keys.

# What clients call the model. Empty takes the checkpoint's folder or Hub id.
name: ""
# The model family, spelled as config.json's `model_type`. null reads it from there.
type: null
# What the model does: generate, embed, or score pairs of texts. `auto` goes by the checkpoint. A
# causal reranker that looks like a chat model, as Qwen3-Reranker may, needs `score`.
task: auto
# The Hub id to download.
source: null
# A folder, Hub id or GGUF model to load in place of `source`.
ckpt_dir: null
# The small model that usually drafts for `source`. infer.draft_model overrides it.
draft: null
# The files to read: safetensors, bin, or auto, which prefers the first.
load_format: auto
# A folder or Hub id with the tokenizer, if the checkpoint's own is not wanted.
tokenizer_path: null
# `auto` reads tokenizer.json. `slow` loads the tokenizer through transformers. With `none`, clients
# send and receive only token ids.
tokenizer_mode: auto
# Run the checkpoint's own code: its tokenizer, or DeepSeek's prompt encoder.
trust_remote_code: false
# A Jinja file, or the name of a built-in template, in place of the checkpoint's.
chat_template: null
# true lets a message that spells out a control token, such as <|im_end|>, become that token. Whoever
# writes a message or a tool's result can then forge any turn.
control_tokens_in_messages: false
# How the model writes tool calls and reasoning. `auto` goes by its template; `none` parses nothing.
tool_call_parser: auto
reasoning_parser: auto
# The model's dimensions in config.json's keys, for sizing it without a download.
architecture: {}
