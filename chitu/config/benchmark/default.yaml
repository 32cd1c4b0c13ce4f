# What benchmarks/benchmark_offline.sh runs. A server warns if any of it is set.

# Batch sizes to measure, one run each. None may exceed infer.max_reqs.
num_reqs_list: [1]
# Tokens in each prompt, and tokens to generate for it.
input_len: 128
output_len: 128
# true lets a request end early on an end-of-sequence token.
stop_with_eos: false
# Times to repeat each run, after a warm-up. The prefix cache is emptied before each.
iters: 3
# Where prompts come from: `random` tokens, or the conversations of the `sharegpt` file at
# `dataset_path`, each cut to `input_len` tokens.
dataset: random
dataset_path: null
# Print the generated text.
debug_print: false
