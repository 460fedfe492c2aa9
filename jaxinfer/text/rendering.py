"""Turns a conversation into a prompt, by way of a chat template that may not take it as it stands."""

import contextlib
from functools import partial
from typing import Any

from jaxinfer.text.chat_template import TemplateRefusalError, reads_tools
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.messages import normalize_messages
from jaxinfer.text.rearrange import no_late_system_message, one_system_message, with_plain_types
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tools.fallback import inline_calls, inline_tools
from jaxinfer.text.tools.syntax import ToolSyntax


def render_conversation(
    tokenizer: Tokenizer, conversation: Conversation, tools: list[Any], template: str, syntax: ToolSyntax
) -> str:
    messages = normalize_messages(conversation.messages)
    if not reads_tools(template):
        messages, tools = inline_tools(messages, tools if conversation.tool_choice.allowed else [], syntax), []
    elif "tool_calls" not in template:  # LFM2's lists the tools, and leaves the calls out.
        messages = inline_calls(messages, syntax)
    for message in messages:
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
            if key in holder:
                holder[key] = syntax.template_call_id(str(holder[key]))
    render = partial(
        tokenizer.apply_chat_template,
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        chat_template_kwargs=conversation.template_kwargs,
    )
    try:
        return render(messages, tools=tools)
    except TemplateRefusalError as error:
        refusal = error
    rearranged = syntax.rearrange(no_late_system_message(one_system_message(messages)))
    if rearranged != messages:
        with contextlib.suppress(TemplateRefusalError):
            return render(rearranged, tools=tools)
    if (plain_tools := list(map(with_plain_types, tools))) != tools:
        with contextlib.suppress(TemplateRefusalError):
            return render(rearranged, tools=plain_tools)
    raise refusal
