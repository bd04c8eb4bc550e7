"""Which data is read, how it becomes token sequences, and which examples meet in which step."""

import io
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from sftlib.errors import InputError
from sftlib.settings.fields import Settings, option
from sftlib.settings.sources import COLUMN_KEYS, READING_KEYS, as_mapping, check_mapping, weights_of

Format = Literal["auto", "squad", "pairs", "alpaca", "chat", "preference", "text", "tokens"]
Shuffle = Literal["groups", "examples", "none"]

DEFAULT_MAX_LENGTH = 2048  # of a window, and for a model that states no positions

# A caller gives one source or several: a name, a `datasets.Dataset`, a `DatasetDict` or a list of dicts, each
# by itself or in a mapping with its own settings.
# So a type checker must take anything, while `Settings` reads the run-time type and makes a tuple of what it is given.
if TYPE_CHECKING:
    Sources = Any
else:
    Sources = tuple[Any, ...]


@dataclass(frozen=True)
class DataSettings(Settings):
    data: Sources = option(
        (), "file, folder, glob or hub id to train on; may be repeated (default: the bundled sample)", metavar="SOURCE"
    )
    _: KW_ONLY
    data_weights: str | tuple[float, ...] | None = option(
        None, "each --data's share of the examples, in order (default: each example once an epoch)", metavar="3,1"
    )
    split: str = option("train", "split to train on, with an optional slice such as train[:10]")
    val_data: Sources = option((), "data to validate on; may be repeated", metavar="SOURCE")
    val_split: str | None = option(None, "split to validate on, with an optional slice", metavar="SPLIT")
    val_fraction: float | None = option(None, "share of the groups to hold out for validation", above=0, below=1)
    max_train: int = option(0, "train on at most this many examples, taken in whole passages; 0 is all", at_least=0)
    max_val: int = option(0, "validate on at most this many examples; 0 is all", at_least=0)
    balance_by: str | None = option(None, "field whose values get even shares of --max-train", metavar="FIELD")
    # From Python, also a function from a row's dict to an `Example`.
    format: Format | Callable[..., Any] = option("auto", "layout of a row; auto reads it from the columns")
    prompt_column: str | None = option(None, "column with the prompt, dotted for nested fields", metavar="FIELD")
    response_column: str | None = option(None, "column with the response, dotted for nested fields", metavar="FIELD")
    prompt_template: str | None = option(None, "prompt built from columns, such as 'Translate: {src}'")
    ignore_field: tuple[str, ...] = option(
        (),
        "pass over this field of a turn, part, call or row, or as NAME=VALUE the rows with that value; may be repeated",
        metavar="NAME",
    )
    encoding: str | None = option(None, "the encoding of text files that are not in Unicode", metavar="NAME")
    prompt_style: Literal["auto", "plain", "chat"] = option(
        "auto", "auto uses the chat template where the tokenizer has one"
    )
    chat_template: str | None = option(None, "a Jinja file, or another model to take it from", metavar="FILE|MODEL")
    chat_template_kwargs: dict[str, Any] | None = option(None, "variables for the chat template", metavar="JSON")
    tools_as_text: bool = option(False, "write tools, calls and results as text, for a chat template that has no tools")
    system: str | None = option(None, "a system prompt for rows that have none; it is saved with the model")
    labels: str | tuple[str, ...] = option(
        "auto",
        "the closed set of replies, one to a line; auto is the model's own, or found where a few replies repeat",
        metavar="auto|none|FILE",
    )
    train_on: Literal["assistant", "last", "all"] = option("assistant", "which turns carry loss")
    max_length: int | None = option(
        None,
        f"longest sequence, in tokens (default: the model's positions; {DEFAULT_MAX_LENGTH} for a window)",
        at_least=2,
    )
    overlong: Literal["skip", "truncate", "error", "windows"] | None = option(
        None,
        "what to do with a longer example; windows reads a question's passage, or plain text, in parts (default: plain "
        "text in parts, and stop at any other training example)",
    )
    on_bad_row: Literal["error", "skip"] = option("error", "what to do with a row that cannot be used")
    data_rules: int = option(
        2,
        "the version of the rules by which rows are read and chosen; a run keeps its own",
        at_least=1,
        below=3,
        flag=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("data", "val_data"):
            for item in getattr(self, name):
                check_mapping(item, name)
                self.with_own(as_mapping(item))  # which checks the values
        object.__setattr__(self, "data_weights", self.data_weights or None)
        weights_of(self.data, self.data_weights)
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), self.encoding)
            except (LookupError, ValueError):
                raise InputError(
                    f"--encoding {self.encoding} is no text encoding; give one such as utf-8, cp1252 or shift_jis"
                ) from None

    @property
    def has_old_rules(self) -> bool:
        """Whether rows are read and chosen as by sftlib 0.2.0 and earlier, for a run that those began."""
        return self.data_rules == 1

    @property
    def cuts_text_in_parts(self) -> bool:
        return self.overlong in (None, "windows") and not self.has_old_rules

    @property
    def weights(self) -> tuple[float, ...] | None:
        return weights_of(self.data, self.data_weights)

    def with_own(self, mapping: dict[str, Any]) -> Self:
        """Give one source's settings. If its mapping names a format or a column, none of the flags' apply."""
        own = {key: mapping[key] for key in READING_KEYS if key in mapping}
        if not own:
            return self
        if own.keys() & COLUMN_KEYS:
            own = {key: getattr(DataSettings, key) for key in COLUMN_KEYS} | own
        return replace(self, data=(), val_data=(), data_weights=None, **own)


@dataclass(frozen=True, kw_only=True)
class StepSettings(Settings):
    global_batch_size: int = option(32, "examples in a step, over all ranks", at_least=1)
    epochs: float = option(1.0, "passes over the data; may be a fraction", above=0, below=10**6)
    max_steps: int | None = option(None, "length of the run in steps; overrides --epochs", at_least=1)
    shuffle: Shuffle = option("groups", "groups keeps examples with a long common start together; none is file order")
    seed: int = option(42, "seed of the shuffle, the subsets and dropout", at_least=0, below=2**63)
    group_size: int = option(8, "most examples of one group that the shuffle keeps together", at_least=1, flag=False)
