# The offline benchmark's workload. The server does not read this group.

# Batch sizes to measure, one run each.
num_reqs_list: [1]
# Tokens in each prompt, and tokens to generate for it.
input_len: 128
output_len: 128
# true lets a request end early on an end-of-sequence token.
stop_with_eos: false
# Times to repeat each run.
iters: 3
# Where prompts come from: `random` tokens, or the `sharegpt` file at `dataset_path`.
dataset: random
dataset_path: null
# Print the generated text.
debug_print: false
