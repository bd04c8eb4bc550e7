"""Choose which hidden states a model's head gets, while the model's own code still makes the logits.

So whatever it does around the head, such as scaling or soft-capping, still happens. `logits_to_keep` does the same,
but not on every model, not row by row, and not a chunk at a time. The probe checks both uses on the live model.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor


@contextmanager
def feeding(model: Any, choose: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """`choose` turns the [rows, width, hidden] that the head would get into the [n, hidden] that it gets."""

    def hook(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (choose(arguments[0])[None], *arguments[1:])

    with model.get_output_embeddings().register_forward_pre_hook(hook, prepend=True):
        yield


def split_at_head(model: Any, inputs: dict[str, Any], index: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The hidden states at `index`, and a function from any of them to their logits, which does not run the body.

    That function calls the model again, with its body made to return what it returned the first time.
    """
    outputs: dict[Any, Any] = {}
    hidden: list[Tensor] = []

    def keep_for_later(states: Tensor) -> Tensor:
        hidden.append(states.flatten(0, 1).index_select(0, index))
        return hidden[0][:1]

    with ExitStack() as stack:
        stack.enter_context(feeding(model, keep_for_later))
        for body in {model.base_model, model.get_decoder()} - {model}:
            stack.enter_context(body.register_forward_hook(lambda body, _, output: outputs.update({body: output})))
        model(**inputs)
    if not outputs:
        raise LookupError("the model has no body that can be run apart from its head")

    def to_logits(states: Tensor) -> Tensor:
        with ExitStack() as stack:
            stack.enter_context(feeding(model, lambda _: states))
            for body, output in outputs.items():
                stack.enter_context(mock.patch.object(body, "forward", lambda *_, output=output, **__: output))
            return model(**inputs).logits[0]

    return hidden[0], to_logits
