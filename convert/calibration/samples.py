"""Reads a text or a file of chats, and cuts it into windows of tokens."""

import io
import json
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from weightcast.formats.common.errors import DamagedError, UnsupportedError, located
from weightcast.formats.common.wording import listed, quoted
from weightcast.places.base import Place

_Item = TypeVar("_Item")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_START_OF_RECORDS = re.compile(r'\s*\[?\s*\{[^\n]*\s*"(messages|conversations|text)"\s*:')
_SPACE = re.compile(r"\s*")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_FORMS = 'Give each line an object with "messages", "conversations" or "text".'
# Only this much of a long file is tokenised. Hardly any text has more characters to a token.
_CHARACTERS_PER_TOKEN = 16
_PASSAGE = re.compile(r".{1,16384}[^\n]{0,1024}\n?", re.DOTALL)


class Document(NamedTuple):
    """A text or a chat. Each begins a window of its own."""

    # Where the file has it, such as "line 3".
    where: str
    text: str
    messages: Sequence[dict[str, Any]] = ()
    tools: Any = None


class Sample(NamedTuple):
    path: str
    documents: Sequence[Document]
    most_tokens: int

    def windows(self, tokenizer: Any, length: int) -> list[list[int]]:
        """If the text has too many tokens, the windows come from all over it."""
        length = min(length, self.most_tokens)
        # A model that expects a first token computes nonsense without it.
        first = [each for each in tokenizer("a").input_ids[:1] if each == tokenizer.bos_token_id]
        windows = []
        with located(path=self.path):
            for document in self.documents:
                text = _rendered(document, tokenizer) if document.messages else document.text
                tokens = tokenizer(text, add_special_tokens=False).input_ids
                tokens = tokens if tokens[: len(first)] == first else first + tokens
                windows += [first + tokens[at + len(first) : at + length] for at in range(0, len(tokens), length)]
        chosen = _drawn(windows, [len(each) for each in windows], self.most_tokens)
        if excess := max(sum(map(len, chosen)) - self.most_tokens, 0):
            # The text's last window may be too short to give up that much.
            del next(window for window in reversed(chosen) if len(window) > excess)[-excess:]
        return chosen


def read_sample(place: Place, most_tokens: int) -> Sample:
    with located(path=place.path):
        with closing(place.open()) as file:
            text = _decoded(file.read(0, file.size))
        documents = documents_in(text, place.path.lower().endswith(_JSON_SUFFIXES), most_tokens * _CHARACTERS_PER_TOKEN)
    return Sample(place.path, documents, most_tokens)


def documents_in(text: str, is_json: bool, most_characters: int) -> list[Document]:
    if is_json or _START_OF_RECORDS.match(text[:4096]):
        documents = [_document(record, where) for where, record in _records(text)]
    else:
        passages = _PASSAGE.findall(text)
        documents = [Document("", "".join(_drawn(passages, [len(each) for each in passages], most_characters)))]
    if not (documents := [each for each in documents if each.text.strip()]):
        raise DamagedError("there is no text in it", "Give some pages of the kind of text that the model is for.")
    return _drawn(documents, [len(each.text) for each in documents], most_characters)


def _drawn(items: Sequence[_Item], sizes: Sequence[int], wanted: int) -> list[_Item]:
    """Always the same random items, until their sizes add up to what is wanted. They keep their order."""
    chosen = []
    for number in random.Random(0).sample(range(len(items)), len(items)):
        if wanted <= 0:
            break
        chosen.append(number)
        wanted -= sizes[number]
    return [items[number] for number in sorted(chosen)]


def _decoded(data: bytes) -> str:
    remedy = "Unpack or export it if need be, and save it as UTF-8."
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise DamagedError("the file is not UTF-8 text", remedy) from None
    if "\0" in text:
        raise DamagedError("the file is not text", remedy)
    return text


def _records(text: str) -> Iterator[tuple[str, object]]:
    """A record may take several lines, and the records may be in one list, as ShareGPT's are."""
    decoder, end, line = json.JSONDecoder(strict=False), 0, 1
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line += space[0].count("\n")
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = f"line {getattr(error, 'lineno', line)} is not valid JSON: {getattr(error, 'msg', error)}"
            raise DamagedError(cause, "Mend or remove that line.") from None
        if isinstance(value, list):
            yield from ((f"item {number} of the list in line {line}", each) for number, each in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, end)


def _document(record: object, where: str) -> Document:
    if not isinstance(record, dict):
        raise DamagedError(f"{where} is not an object", _FORMS)
    turns = record.get("messages") or record.get("conversations")
    if isinstance(turns, list):
        messages = [_message(turn, where) for turn in turns]
        return Document(where, "".join(each["content"] for each in messages), messages, record.get("tools") or None)
    if not turns and isinstance(text := record.get("text"), str):
        return Document(where, _encodable(text))
    if not turns and any(record.get(key, True) in (None, []) for key in ("messages", "conversations", "text")):
        return Document(where, "")
    raise DamagedError(f"{where} has neither a chat nor a text, but {listed(list(record), 5) or 'nothing'}", _FORMS)


def _message(turn: object, where: str) -> dict[str, Any]:
    if not isinstance(turn, dict) or not isinstance(role := turn.get("role", turn.get("from")), str):
        raise DamagedError(
            f"a message in {where} has no role", 'Give each "role" and "content", or "from" and "value".'
        )
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        # Pictures are left out, since only the language model is measured.
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(part for part in parts if isinstance(part, str))
    if not (isinstance(content, str) or (content is None and ("content" in turn or turn.get("tool_calls")))):
        raise DamagedError(f"the message of {quoted(role)} in {where} has no text", 'Put that in "content" or "value".')
    given = {key: value for key, value in turn.items() if value is not None}
    return given | {"role": _SHAREGPT_ROLES.get(role.lower(), role.lower()), "content": _encodable(content or "")}


def _encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _rendered(chat: Document, tokenizer: Any) -> str:
    plain = 'put the chats\' words into "text", or into a plain text file'
    if not tokenizer.chat_template:
        raise UnsupportedError(f"{chat.where} is a chat, but the model has no chat template", f"Instead, {plain}.")
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat.messages]
    # The templates of some vision models silently drop content that is not a list of parts.
    complaints = []
    for messages in (chat.messages, in_parts):
        try:
            text: str = tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False)
        # A template can fail in any way.
        except Exception as error:
            complaints.append(str(error))
            continue
        if any(each["content"].strip() in text for each in chat.messages if each["content"].strip()):
            return text
        complaints.append("it leaves out what was said")
    raise UnsupportedError(
        f"the model's chat template can't take {chat.where}: {complaints[0]}", f"Mend or remove that chat, or {plain}."
    )
