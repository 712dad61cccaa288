"""The folders within a folder of token files. They are not read, so those that hold tokens are reported."""

import os
from collections import defaultdict
from collections.abc import Iterable

from tarred_datasets.formats import stored_index
from tarred_datasets.formats.tokens import names
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.patterns import TAR_SUFFIXES


def is_data_file(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES) or names.is_token_file(name)


def local_with_tokens(folders: Iterable[str]) -> list[str]:
    """Those of these folders that hold tokens, at any depth."""
    return [own for own in folders if _holds_tokens(own, (name for *_, files in os.walk(own) for name in files))]


def remote_with_tokens(folder: str, storage: Storage) -> list[str]:
    """The folders within one of a store that hold tokens, at any depth."""
    start = len(urls.split_query(urls.join(folder, ""))[0])
    inside = defaultdict(list)
    for path in storage.store.list(urls.join(folder, "*/**")):
        inside[urls.join(folder, path[start:].partition("/")[0])].append(urls.base_name(path))
    return [urls.shown(own) for own, files in inside.items() if _holds_tokens(own, files)]


def _holds_tokens(folder: str, files: Iterable[str]) -> bool:
    name = urls.base_name(folder)
    if name == stored_index.FOLDER or names.is_side_file(name):
        return False
    return any(is_data_file(own) and not names.is_side_file(own) and not names.other_field(own, None) for own in files)
