"""--ignore-setting: the settings that, by the user's word, do not matter."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any


class IgnoredSettings:
    """The globs of --ignore-setting, and the settings that they have covered.

    A glob covers only keys that are unknown or unsupported, so not even `*` can lose one that is mapped. As --set does
    not reach Megatron's args or a Cerebras YAML, a mapped key of those can be left out too, by its full name.
    """

    def __init__(self, globs: Iterable[str] = ()) -> None:
        # A flag's spelling stands for its arg.
        self.globs = {glob: glob.removeprefix("--").replace("-", "_") for glob in globs}
        self.unused = list(self.globs)
        self.covered: dict[str, Any] = {}

    def covers(self, key: str, value: Any) -> bool:
        globs = [glob for glob, spelt in self.globs.items() if fnmatchcase(key, glob) or fnmatchcase(key, spelt)]
        if globs:
            self.covered[key] = value
            self.unused = [glob for glob in self.unused if glob not in globs]
        return bool(globs)

    def without_named(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """The config without the keys that are named in full."""
        names = {*self.globs, *self.globs.values()}
        if not names:
            return config
        return {key: value for key, value in config.items() if not (key in names and self.covers(key, value))}

    def notes(self) -> Iterator[str]:
        if self.covered:
            yield f"Ignored, as --ignore-setting says: {listed(self.covered)}."
        for glob in self.unused:
            yield f"--ignore-setting {glob} matches no unknown or unsupported setting, and changes nothing."


def listed(settings: Mapping[str, Any], most: int = 30) -> str:
    """Settings with their values, for a message."""
    shown = [f"{key:.80}={value!r:.40}" for key, value in list(settings.items())[:most]]
    return ", ".join(shown) + (f" and {len(settings) - most:,} more" if len(settings) > most else "")
