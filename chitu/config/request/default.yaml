# What test/single_req_test.py and test/single_req_compare.py run. The server does not read this group.

# Tokens in a made-up prompt. -1 uses the built-in prompts.
prompt_tokens_len: -1
# Tokens to generate for each prompt.
max_new_tokens: 128
# From -2 to 2: taken off a token's logit for each time that it has been generated.
frequency_penalty: 0.0
# Where single_req_test.py saves its run. null saves nothing.
save_path: null
# The saved run that single_req_compare.py checks against. null checks against transformers.
compare_path: null
# The error at which the comparison fails. `auto` picks one that suits the precision.
tolerance: auto
