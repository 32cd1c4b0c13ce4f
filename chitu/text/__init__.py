"""Text in and out: a conversation becomes prompt tokens, and output tokens become events.

`conversation` has the types at both ends, and `formats` each model family's markup. The rest is:

    tokenizer           tokenizer, loading
    prompts             chat, template, role_adapter, tool_adapter, control_tokens, deepseek
    output pipeline     pipeline, harmony, tool_parser, literals, tagged_arguments, reader,
                        reasoning_budget
    structured outputs  grammar, grammar_worker, lark, schemas, schema_rewriting
"""
