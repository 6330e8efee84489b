"""Chat templates for tests of prompts."""

from tests.support.vocabulary import QWEN

# The built-in template, made to refuse every conversation that the template Qwen publishes refuses.
STRICT = (
    """
{%- for message in messages %}
    {%- if message.role not in ('system', 'user', 'assistant', 'tool') %}
        {{- raise_exception('Unknown role.') }}
    {%- elif message.role == 'system' and not loop.first %}
        {{- raise_exception('A system message must come first.') }}
    {%- endif %}
{%- else %}
    {{- raise_exception('No messages.') }}
{%- endfor %}
{%- for message in messages if message.role == 'user' and not (
    (message.content | trim).startswith('<tool_response>')
    and (message.content | trim).endswith('</tool_response>')
) %}
{%- else %}
    {{- raise_exception('No user message.') }}
{%- endfor %}"""
    + QWEN
)
