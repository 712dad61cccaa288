"""The errors that bad data or a bad set-up raise. A wrong argument is a plain `ValueError`."""

import os
import pickle
import traceback


class TarredError(Exception):
    """The base of the errors that bad data or a bad set-up raise.

    The message names the file, the place and the remedy. An error keeps its type when it is raised in a worker. A wrong
    argument is a plain `ValueError` instead.

    Example:
        ```python
        try:
            batches = list(loader)
        except td.TarredError as error:
            print(error)
        ```
    """


class ManifestError(TarredError, ValueError, RuntimeError):
    """A manifest cannot be read, or one of its lines cannot be used.

    It is also a `ValueError` and a `RuntimeError`.

    Example:
        ```python
        try:
            td.pack("train.json", "data/train")
        except td.ManifestError as error:
            print(error)
        ```
    """


class ShardError(TarredError):
    """A shard is missing, cut, damaged or changed, or lacks a member that the manifest lists.

    Under `on_error="skip"`, the samples that it affects are left out and counted. A shard that is replaced during a run
    is always an error. Raise it in `Catalog.members` for bytes that are lost.

    Example:
        ```python
        try:
            sample = dataset.get("utt7")
        except td.ShardError as error:
            print(error)
        ```
    """


class DecodeError(TarredError, ValueError, RuntimeError):
    """A member was read, but its bytes do not give a sample.

    Under `on_error="skip"`, the sample is left out and counted, so raise it for bad data in your own `load`. It is also
    a `ValueError` and a `RuntimeError`.

    Example:
        ```python
        def load(self, row, member, context):
            if not member.size:
                raise td.DecodeError(f"{member} is empty. Pack it again.")
            return member.read()
        ```
    """


class NoFrames(DecodeError):
    """A clip, or the part of it that a line names, is empty."""


class StateError(TarredError):
    """A stored loader state does not fit this loader, as when it was saved on other data.

    Example:
        ```python
        try:
            loader.load_state_dict(state)
        except td.StateError as error:
            print(error)
            loader.load_state_dict(state, strict=False)  # Go on with the next epoch.
        ```
    """


class ConfigError(TarredError, ValueError):
    """The settings, taken together with the data, cannot give a loader.

    An unknown key in a config is one case, and an epoch without any step is another. It is also a `ValueError`.

    Example:
        ```python
        try:
            loader = td.from_config("asr.yaml")
        except td.ConfigError as error:
            print(error)
        ```
    """


class ShardChanged(ShardError):
    """A shard is no longer the one that was planned for. It is never skipped: the data has been replaced."""


class Unreachable(ShardError):
    """A server or a command does not give a file. Asking again at once would fail in the same slow way."""


class WatchTimeout(ShardError, TimeoutError):
    """`watch` has waited in vain."""


class NothingLeft(ManifestError):
    """The filters have left a dataset without a sample."""


class _PlainKeyError(KeyError):
    __str__ = Exception.__str__  # A KeyError would put the whole message in quotes.


class LabelError(ManifestError, _PlainKeyError):
    """A `ManifestError` where NeMo raises `KeyError`."""


class AbsentMember(ShardError, _PlainKeyError):
    """A `ShardError` from a mapping of members."""


class ConfigKeyError(ConfigError, _PlainKeyError):
    """A `ConfigError` where NeMo raises `KeyError`."""


def picklable(error: BaseException, worker: str) -> BaseException:
    """The error of a worker process in a form that its parent can unpickle, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"Raised in {worker} {os.getpid()}:\n{trace}")
    return error
