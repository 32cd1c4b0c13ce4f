"""Harmony's markup, and a template that is as particular as gpt-oss's own."""

THEN = "<|end|><|start|>assistant"
THINK, SAY, FINAL = (
    f"<|channel|>{each}<|message|>" for each in ("analysis", "commentary", "final")
)

# It shows one call a turn, and needs descriptions, string defaults, and text or thought alone.
TEMPLATE = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}
{%- if tools %} namespace functions {% for t in tools %}
{{- t.function.name + ': ' + t.function.description }}
{%- set properties = t.function.get('parameters', {}).get('properties', {}) %}
{%- for p in properties.values() if p.enum and p.default %}
{{- ' or ' + p.default }}{% endfor %}{% endfor %}{% endif %}<|end|>
{%- for m in messages %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}
{%- if m.content and m.thinking %}{{ raise_exception('One or the other.') }}{% endif %}
{%- if m.content or m.thinking %}
{{- '<|start|>assistant<|channel|>analysis<|message|>' + (m.content or m.thinking) }}<|end|>
{%- endif %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary<|message|>
{{- f.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>
{{- m.content }}<|end|>
{%- endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
