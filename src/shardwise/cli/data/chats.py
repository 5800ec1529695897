"""Chats, and the text that a model's chat template makes of them."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

Message = dict[str, Any]

_SPOKEN_FIELDS = ("tool_calls", "reasoning_content", "thinking")  # as opposed to ids, names and other bookkeeping


class Chat(NamedTuple):
    messages: list[Message]
    system: str = ""  # given beside the messages
    tools: list[Any] | None = None

    def turns(self) -> list[Message]:
        return [{"role": "system", "content": self.system}, *self.messages] if self.system else self.messages

    def bare(self) -> "Chat":
        """Only the roles and contents of the messages."""
        return Chat([{"role": each["role"], "content": each.get("content") or ""} for each in self.messages])

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each role and all that it says, for a model without a template."""
        if self.tools:
            yield "tools", json.dumps(self.tools, ensure_ascii=False)
        for message in self.turns():
            said = (message.get(key) for key in ("reasoning_content", "thinking", "content", "tool_calls"))
            parts = (part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in said if part)
            yield message["role"], "\n".join(parts)


def render(tokenizer: Any, chat: Chat, *, prompt: bool = False) -> str:
    """What the template writes, with `prompt` up to where the assistant begins."""
    turns = chat.turns()
    try:
        return tokenizer.apply_chat_template(turns, tools=chat.tools, tokenize=False, add_generation_prompt=prompt)
    except Exception as error:  # a template may raise anything
        if all(turn.get("content") is not None for turn in turns):
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None
    # Beside a tool call, some templates need the content to be null, and others need it to be text.
    filled = [each | {"content": each.get("content") or ""} for each in chat.messages]
    return render(tokenizer, chat._replace(messages=filled), prompt=prompt)


def left_out(tokenizer: Any, chat: Chat, text: str) -> Iterator[str]:
    """The fields of `chat` that make no difference to `text`, which the template has written for it."""
    without = {"system": chat._replace(system="")} if chat.system else {}
    if chat.tools:
        without["tools"] = chat._replace(tools=None)
    for field in _SPOKEN_FIELDS:
        if any(each.get(field) for each in chat.messages):
            rest = [{key: value for key, value in each.items() if key != field} for each in chat.messages]
            without[field] = chat._replace(messages=rest)
    for field, less in without.items():
        try:
            if render(tokenizer, less) == text:
                yield field
        except ValueError:  # the template needs the field, so it reads it
            continue
