"""tidemill's own chat template, which can write out every part of a chat.

Reasoning and calls have the tags of Qwen and Hermes, for which inference servers have parsers.
"""

from typing import Any

_CHATML_TOKENS = {"<|im_start|>", "<|im_end|>"}

# Each frame defines what opens and what closes a turn.
_PLAIN = (
    "{% macro head(role) %}{{ role | capitalize ~ ':\\n' }}{% endmacro %}"
    "{% macro foot(role) %}{{ eos_token if role == 'assistant' and eos_token }}{{ '\\n\\n' }}{% endmacro %}"
    "{{ bos_token if bos_token and bos_token != eos_token }}"
)
_CHATML = (
    "{% macro head(role) %}{{ '<|im_start|>' ~ role ~ '\\n' }}{% endmacro %}"
    "{% macro foot(role) %}{{ '<|im_end|>\\n' }}{% endmacro %}"
    "{{ bos_token if bos_token and bos_token not in (eos_token, '<|im_start|>') }}"
)
_TURNS = (
    "{% if tools %}{{ head('system') ~ 'You can call these tools.\\n<tools>\\n' }}"
    "{% for tool in tools %}{{ tool | tojson ~ '\\n' }}{% endfor %}"
    "{{ '</tools>' ~ foot('system') }}{% endif %}"
    "{% for message in messages %}"
    "{{ head(message.role) }}"
    "{{ '<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' if message.reasoning_content }}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{% set arguments = call.function.arguments %}"
    "{{ '\\n' if message.content or not loop.first }}"
    "{{ '<tool_call>\\n{\"name\": ' ~ call.function.name | tojson ~ ', \"arguments\": ' }}"
    "{{ (arguments if arguments is string else arguments | tojson) ~ '}\\n</tool_call>' }}"
    "{% endfor %}"
    "{{ foot(message.role) }}"
    "{% endfor %}"
    "{{ head('assistant') if add_generation_prompt }}"
)

# It needs no token that the model has not seen.
PLAIN_TEMPLATE = _PLAIN + _TURNS


def builtin_template(tokenizer: Any) -> str:
    """With ChatML's frame for a model that has its tokens, so that it has less to learn anew."""
    return _CHATML + _TURNS if tokenizer.get_added_vocab().keys() >= _CHATML_TOKENS else PLAIN_TEMPLATE
