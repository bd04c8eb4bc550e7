"""Keep fewer activations for a long pass, by making the cheap ones again in the backward pass.

Autograd saves the inputs of a product or an activation function, and then the next layer saves the result too. Here
that layer gets a way to make the result again from those inputs, which costs no matrix product and gives the same
bits. In a Llama block it drops four of a norm's six tensors and two of the MLP's four.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

ABOVE_TOKENS = 1024  # in a pass; a shorter one's activations are small beside the optimizer's state

# By the name of autograd's node. The backward pass reaches a node after all that use its result, so it is still whole.
_REMAKE: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: functional.silu(node._saved_self),
    "GeluBackward0": lambda node: functional.gelu(node._saved_self, approximate=node._saved_approximate),
}


def cheap_activations() -> saved_tensors_hooks:
    """The context of the forward pass. Not for sharded weights, which a product may need after they are freed."""
    return saved_tensors_hooks(_pack, lambda get: get())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base  # a linear layer saves a flattened view
    if not (tensor.requires_grad and _can_remake(whole)):
        return _kept(tensor)
    node: Any = whole.grad_fn
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: _REMAKE[node.name()](node).contiguous().as_strided(*view)


def _can_remake(tensor: Tensor) -> bool:
    node = tensor.grad_fn
    if node is None or node.name() not in _REMAKE:
        return False
    # A product saves each factor only for the other's gradient.
    has_saved_inputs = all(source is not None for source, _ in node.next_functions)
    return has_saved_inputs and type(tensor) is Tensor and tensor._version == 0 and tensor.is_contiguous()


def _kept(tensor: Tensor) -> Callable[[], Tensor]:
    """With the check for changes in place, which autograd leaves out under hooks."""
    version = tensor._version
    kept = tensor.detach()  # or a node that saves its own output would never be freed

    def get() -> Tensor:
        if kept._version != version:
            raise RuntimeError("a tensor that the backward pass needs has been modified by an inplace operation")
        return kept

    return get
