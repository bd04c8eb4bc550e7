"""The evaluation prompts of the validation rows. They are cached apart, so that no training row is encoded twice.

A source's own entry is written before its validation rows are chosen, and holds no text. So those rows are read once
more, for the prompt to generate from and the references to score against.
"""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from sftlib.data.corpus.cache import cached
from sftlib.data.corpus.encoded import EncodedSource, batched
from sftlib.data.corpus.progress import Progress
from sftlib.data.corpus.tables import map_table
from sftlib.data.encoding import limits
from sftlib.data.encoding.trained_turns import up_to
from sftlib.data.example import EvalPrompt, Example, trained_replies
from sftlib.data.formats.example_reader import Item

# The text is JSON, which unlike Arrow's strings can hold a lone surrogate.
EVAL_PROMPTS = pa.schema({"row": pa.int64(), "text": pa.string(), "prompts": pa.list_(pa.list_(pa.int32()))})
_EARLIER = "an earlier turn"

# Thai, Lao, Tibetan, Burmese, Khmer, the Japanese kana and the Chinese characters.
_UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U000323af"
)
_CHARACTER = re.compile(f"[{_UNSPACED}]")
CHARACTER_OR_WORD = re.compile(f"[{_UNSPACED}]|[^{_UNSPACED}\\s]+")


def is_unspaced(passage: str) -> bool:
    """Whether it has more characters of such a script than other words. English that quotes a Chinese name has not."""
    characters = len(_CHARACTER.findall(passage))
    return characters > 0 and 2 * characters > len(CHARACTER_OR_WORD.findall(passage))


def load_eval_prompts(encoded: EncodedSource, rows: NDArray[np.int64], rows_before: int) -> list[EvalPrompt]:
    """The prompts of these row numbers. One with no id gets its number, counted on from the sources before."""
    inputs = encoded.inputs | {"questions": xxhash.xxh3_128_hexdigest(rows.tobytes())}
    entry = cached(inputs, lambda folder: _write(folder / "questions.arrow", encoded, set(rows.tolist())))
    encoded.entries.append(entry)
    table = map_table(entry.folder / "questions.arrow").read_all()
    numbers = encoded.index["row"].to_numpy()
    prompts = []
    for row, text, ids in zip(table["row"].to_pylist(), table["text"].to_pylist(), table["prompts"], strict=True):
        name, turn, kind, prompt, references, tools, calls, unspaced = json.loads(text)
        if name is None:
            name = str(rows_before + row)
        whole, *windows = (part.values.to_numpy() for part in ids)
        prompts.append(
            EvalPrompt(
                id=f"{name}#{turn}" if turn else name,
                kind=kind,
                prompt=prompt,
                prompt_ids=whole,
                references=tuple(references),
                windows=tuple(windows),
                tools=tuple(tools),
                calls=tuple(calls),
                is_last=not turn,
                is_unspaced=unspaced,
                source=encoded.source.label,
                place=encoded.place(int(numbers.searchsorted(row))),
            )
        )
    return prompts


def _write(path: Path, encoded: EncodedSource, rows: set[int]) -> None:
    chosen = (item for item in encoded.reader.read() if item.number in rows)
    with (
        pa.OSFile(str(path), "wb") as file,
        pa.ipc.new_file(file, EVAL_PROMPTS) as writer,
        Progress(f"Encoding the questions of {encoded.source.name}") as progress,
    ):
        for batch in batched(_scored_turns(chosen)):
            examples = [item.example for item in batch if isinstance(item.example, Example)]
            records = []
            for item, example, prompt in zip(batch, examples, encoded.encoder.eval_prompts(examples), strict=True):
                if prompt is None:  # plain text and tokens have nothing to answer
                    continue
                turn = len(example.messages) if item.place == _EARLIER else None
                facts = [example.id, turn, prompt.kind, prompt.prompt, prompt.references, prompt.tools, prompt.calls]
                facts.append(is_unspaced(example.passage))
                ids = [prompt.prompt_ids, *prompt.windows]
                records.append({"row": item.number, "text": json.dumps(facts), "prompts": ids})
            writer.write_batch(pa.RecordBatch.from_pylist(records, EVAL_PROMPTS))
            progress.advance(len(batch))
    encoded.check_unchanged()


def _scored_turns(items: Iterable[Item]) -> Iterator[Item]:
    """Each example, for its last reply, after the same up to each earlier reply that calls a tool."""
    for item in items:
        example = item.example
        if isinstance(example, Example):
            for index in trained_replies(example)[:-1][: limits.MAX_TURNS]:
                if example.messages[index].get("tool_calls"):
                    yield item._replace(example=up_to(example, index), place=_EARLIER)
            yield item
