"""Parse YAML that anyone may have written, in bounded memory and time, with one kind of error."""

import re
from typing import Any

import yaml

# The most that expanding its aliases may add to a document.
EXTRA_VALUES = 100_000
EXTRA_CHARACTERS = 1 << 20
MAX_NUMBER_LENGTH = 100  # long numbers take quadratic time, and Python refuses to print them
NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")  # no path or argument can hold these
NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


def parse_yaml(text: str | bytes, unique_keys: bool = True) -> Any:
    """Return the document as plain data, or raise YAMLError.

    With `unique_keys`, a repeated key is an error, where YAML would silently keep the last value.
    """
    loader = _Loader(text)
    try:
        root = loader.get_single_node()
        if root is None:
            return None
        _check_document(root, len(text), unique_keys)
        return loader.construct_document(root)
    except RecursionError:
        raise _error("it is nested too deeply", loader.get_mark()) from None
    except (ValueError, OverflowError):  # PyYAML's scanner does not wrap these in a YAMLError
        raise _error("an escape or a number in it is out of range", loader.get_mark()) from None
    finally:
        loader.dispose()


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):  # as for `!!int three` and `0x_`
            kind = node.tag.rpartition(":")[2]
            raise _error(f"a value is no valid {kind}; correct it, or put it in quotes", node.start_mark) from None

    def construct_date(self, node: yaml.ScalarNode) -> str:
        """Return a date as its text, since a revision or a template option may look like one."""
        return self.construct_yaml_str(node)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_date)


def _check_document(root: yaml.Node, size: int, unique_keys: bool) -> None:
    """Raise YAMLError unless the document of `size` characters stays small when its aliases expand."""
    pending = [root]
    values = characters = 0
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            _check_scalar(node)
            characters += len(node.value)
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
            values += len(node.value)
        else:
            _check_keys([key for key, _ in node.value], unique_keys)
            pending += [part for pair in node.value for part in pair]
            values += 2 * len(node.value)
        if values > size + EXTRA_VALUES or characters > size + EXTRA_CHARACTERS:
            raise yaml.MarkedYAMLError(problem=f"its aliases expand to over {EXTRA_VALUES:,} values or 1 MiB")


def _check_scalar(node: yaml.ScalarNode) -> None:
    if node.tag in NUMBERS and len(node.value) > MAX_NUMBER_LENGTH:
        raise _error(f"a number has over {MAX_NUMBER_LENGTH} digits; if it is text, put it in quotes", node.start_mark)
    if found := NOT_TEXT.search(node.value):
        raise _error(f"a text holds the character {found[0]!a}", node.start_mark)


def _check_keys(keys: list[yaml.Node], unique: bool) -> None:
    seen = set()
    for key in keys:
        if not isinstance(key, yaml.ScalarNode):
            raise _error("a key is a list or a mapping, and must be a name", key.start_mark)
        if unique and key.value in seen:
            raise _error(f"'{key.value:.80}' is given twice", key.start_mark)
        seen.add(key.value)


def _error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
