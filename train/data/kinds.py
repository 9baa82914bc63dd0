"""Whether the files of one `--data` hold tokens, chats or text."""

import os

from jaxattn.errors import InputError
from jaxattn.utils.files import refuse_lfs_pointer
from jaxattn.utils.terminal import quoted, say

from .conversations import MESSAGE_FIELDS, holds_conversation
from .formats import looks_like_json_lines, read_unpacked, refuse_other_formats, without_compression
from .paths import DataFiles
from .reader import Reader
from .token_files import is_token_file


def hold_tokens(files: DataFiles, reader: Reader) -> bool:
    """Whether the files hold tokens and not text. Anything else is refused at once, by its first bytes."""
    kinds, misnamed = {}, None
    for path in files:
        if not os.path.isfile(path) and os.path.exists(path):
            raise InputError(
                f"{quoted(path)} is a pipe or a device, and data is read more than once. Save it to a file."
            )
        head = next(read_unpacked(path), b"")
        refuse_lfs_pointer(path, head)
        if not (tokens := without_compression(path) == path and is_token_file(path, head)):
            refuse_other_formats(path, head)
            if misnamed is None and reader.format_of(path) == "text" and looks_like_json_lines(head):
                misnamed = path
        kinds[tokens] = path
    if len(kinds) == 2:
        raise InputError(
            f"{quoted(files.name)} names both tokens ({quoted(kinds[True])}) and text "
            f"({quoted(kinds[False])}). Narrow it to one kind."
        )
    if misnamed is not None:
        say(f"{quoted(misnamed)} is read as plain text, braces and all. If it is JSON Lines, name it .jsonl.")
    return True in kinds


def hold_chats(files: DataFiles, reader: Reader, text_field: str | None) -> bool:
    """Each file's first row decides."""
    kinds, both = {}, None
    for path in files:
        if (row := reader.first_row(path)) or reader.format_of(path) == "text":
            kinds[is_chat := holds_conversation(row, reader.text_field)] = path
            if (
                not is_chat
                and text_field is None
                and (field := next((x for x in MESSAGE_FIELDS if x in row), None))
            ):
                both = f"{quoted(path)} is read by its 'text'. For its chats, pass --text-field {field}."
    if len(kinds) == 2:
        raise InputError(
            f"{quoted(files.name)} names both chats ({quoted(kinds[True])}) and text "
            f"({quoted(kinds[False])}). Give each kind a --data of its own, with a glob in quotes."
        )
    if both is not None:
        say(both)
    return True in kinds


def check_field_is_used(text_field: str, sources: list[DataFiles], reader: Reader) -> None:
    if all(reader.format_of(path) == "text" for files in sources for path in files):
        raise InputError(
            f"text_field is {quoted(text_field)}, but {quoted(sources[0].name)} names no JSON Lines or "
            "table. Rename such files to .jsonl or .csv, or leave --text-field out."
        )
