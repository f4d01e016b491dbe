"""Attention within a packed row, through the `AttentionInterface` of `transformers`.

The model still decides who may see whom: its window, or image tokens that see each other. We get
that rule in place of a mask, and add that a token only sees its own sequence. The first layer makes
a plan of one of two kinds, and all layers follow it:

    Runs    one call of FlashAttention for the whole row, with no mask: see packing.py
    Blocks  for any device and any rule. A block's first sequence is causal and needs no mask. Only
            the branches after it get one
"""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from vlm_ddp.inputs.packing import Runs
from vlm_ddp.util.errors import UserError

# cuDNN's attention makes a plan for each new shape, and ours change with every batch and token.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# (query, key, value, mask, dropout, scale, causal), with tensors of [batch, heads, tokens, width]
type Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, float, float, bool], Tensor]
# Whether the token at one place may see that at another.
type Rule = Callable[[Tensor, Tensor], Tensor]


class Block(NamedTuple):
    lead: int  # so many of its first tokens are one causal sequence
    mask: Tensor  # [its other tokens, all its keys]


class Blocks(NamedTuple):
    blocks: list[Block]


type Plan = Runs | Blocks


class Row(Protocol):
    @property
    def runs(self) -> Runs | None: ...

    def blocks(self, rule: Rule, is_causal: bool, window: int | None = None) -> list[Block]:
        """Their masks are true where a key is visible. The rule can't speak of tokens that are not
        in the row, so for those there is the layer's `window`."""

    def keys_for(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values to attend to. Generation and --prefix add those of earlier calls."""


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float,
    causal: bool = False,
) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale)


def eager(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float,
    causal: bool = False,
    drop: Callable[[Tensor, float], Tensor] = F.dropout,
) -> Tensor:
    scores = (query * scale) @ key.mT
    if causal:
        mask = scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    if mask is not None:
        scores = scores + mask
    return drop(scores.softmax(-1), dropout) @ value


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """The form of a mask that every kernel takes: 0 where visible, minus infinity elsewhere."""
    keys = visible.shape[-1]
    # A GPU's kernel would copy the mask in every layer, unless its rows start at multiples of 16.
    mask = visible.new_zeros(*visible.shape[:-1], keys + -keys % 16, dtype=dtype)
    return mask[..., :keys].masked_fill_(~visible, -torch.inf)


def rule_as_mask(mask_function: Callable[..., Tensor], device: torch.device, **_: Any) -> Tensor:
    """What the model gets when it asks for a mask. It only passes a 4D tensor on untouched."""
    first = torch.zeros((), dtype=torch.long, device=device)  # of the batch, and of the heads
    carrier: Any = torch.empty(1, 1, 0, 0, device=device)
    carrier.rule = partial(mask_function, first, first)
    carrier.is_causal = mask_function is causal_mask_function  # and nothing more
    carrier.plans = {}
    return carrier


def flash_suits(module: nn.Module, dtype: torch.dtype, device: torch.device) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or torch.version.hip:
        return False
    width = getattr(module, "head_dim", 1)
    has_plain_heads = width % 8 == 0 and width <= 256 and not hasattr(module, "v_head_dim")
    is_new_enough = torch.cuda.get_device_capability(device) >= (8, 0)
    return has_plain_heads and is_new_enough and torch.backends.cuda.is_flash_attention_available()


def carrier_in(mask: Any, module: nn.Module, row: Row | None) -> Any:
    """What `rule_as_mask` has made."""
    if getattr(mask, "_base", None) is not None:  # Gemma 4 passes on a view of it
        mask = mask._base
    if row is None or not hasattr(mask, "rule"):
        raise UserError(f"{type(module).__name__} needs more than plain, masked attention")
    return mask


@torch.compiler.disable
def plan_for(
    kernel: Kernel,
    module: nn.Module,
    row: Row | None,
    carrier: Any,
    dtype: torch.dtype,
    group: int,
    window: int | None = None,
) -> Plan:
    """`group` is the number of query heads that share a key head."""
    carrier = carrier_in(carrier, module, row)
    assert row is not None
    kind = (group, getattr(module, "head_dim", None))
    if kind in carrier.plans:
        return carrier.plans[kind]

    is_plain = carrier.is_causal and kernel is sdpa
    runs = row.runs if is_plain and flash_suits(module, dtype, carrier.device) else None
    if runs:
        carrier.plans[kind] = runs
    else:
        blocks = row.blocks(carrier.rule, carrier.is_causal, window)
        carrier.plans[kind] = Blocks(
            [Block(lead, additive(visible.tile(group, 1), dtype)) for lead, visible in blocks]
        )
    return carrier.plans[kind]


def attend(
    kernel: Kernel,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    row: Row | Plan | None = None,  # a compiled layer is handed its plan
    **others: Any,
) -> tuple[Tensor, None]:
    if others.get("softcap") or others.get("s_aux") is not None:
        raise UserError(f"{type(module).__name__} needs more than plain, masked attention")
    scale = scaling or query.shape[-1] ** -0.5
    if isinstance(row, (Runs, Blocks)):
        plan = row
    else:
        group = query.shape[1] // key.shape[1]
        window = others.get("sliding_window")
        plan = plan_for(kernel, module, row, attention_mask, value.dtype, group, window)
        assert row is not None
        key, value = row.keys_for(module, key, value)
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotary embeddings may widen them
    if isinstance(plan, Runs):
        return in_runs(query, key, value, plan, dropout, scale), None
    return in_blocks(kernel, query, key, value, plan.blocks, dropout, scale), None


def in_runs(
    query: Tensor, key: Tensor, value: Tensor, runs: Runs, dropout: float, scale: float
) -> Tensor:
    """With more keys than queries, FlashAttention takes the queries to be the last tokens."""
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    key = key.index_select(0, runs.key_places)
    value = value.index_select(0, runs.key_places)
    starts = (runs.query_starts, runs.key_starts)
    longest = (runs.longest or query.shape[0], runs.longest or key.shape[0])
    # `varlen_attn` wraps this operation. It has no dropout, and in new releases may pick cuDNN.
    output, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *starts, *longest, dropout, True, False, scale=scale
    )
    return output[None]


def in_blocks(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: list[Block],
    dropout: float,
    scale: float,
) -> Tensor:
    heads, key_heads = query.shape[1], key.shape[1]
    group = heads // key_heads
    lengths = [length for lead, mask in blocks for length in (lead, mask.shape[0] // group)]
    queries = query.split(lengths, dim=2)
    columns = [mask.shape[1] for _, mask in blocks]
    keys, values = key.split(columns, dim=2), value.split(columns, dim=2)

    outputs = []
    for n, (lead, mask) in enumerate(blocks):
        if lead:
            k, v = repeat_kv(keys[n][:, :, :lead], group), repeat_kv(values[n][:, :, :lead], group)
            outputs.append(kernel(queries[2 * n], k, v, None, dropout, scale, True))
        if mask.shape[0]:
            # Query heads that share a key head are stacked as rows, so that keys are not copied.
            stacked = queries[2 * n + 1].reshape(1, key_heads, -1, query.shape[-1])
            output = kernel(stacked, keys[n], values[n], mask, dropout, scale, False)
            outputs.append(output.reshape(1, heads, -1, output.shape[-1]))
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).contiguous()


def attend_with_own(
    name: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    row: Row,
    **others: Any,
) -> tuple[Tensor, None]:
    """Someone's own attention function gets each block as if it were a sequence with a mask."""
    carrier = carrier_in(attention_mask, module, row)
    if name not in carrier.plans:
        blocks = row.blocks(carrier.rule, carrier.is_causal, others.get("sliding_window"))
        masks = [whole_mask(block) for block in blocks]
        if AttentionMaskInterface()[name] is not sdpa_mask:
            masks = [additive(mask, value.dtype) for mask in masks]
        carrier.plans[name] = masks
    masks = carrier.plans[name]
    key, value = row.keys_for(module, key, value)
    queries = query.split([mask.shape[0] for mask in masks], dim=2)
    keys = key.split([mask.shape[1] for mask in masks], dim=2)
    values = value.split([mask.shape[1] for mask in masks], dim=2)

    outputs = []
    for q, k, v, mask in zip(queries, keys, values, masks, strict=True):
        if len(mask):  # in generation, all of a block's answers may have ended
            output, _ = AttentionInterface()[name](module, q, k, v, mask[None, None], **others)
            outputs.append(output)
    return torch.cat(outputs, dim=1), None


def whole_mask(block: Block) -> Tensor:
    """[its tokens, its keys]"""
    causal = block.mask.new_ones(block.lead, block.mask.shape[1]).tril()
    return torch.cat([causal, block.mask])


def is_stock(name: str | None) -> bool:
    """Whether this `attn_implementation` is plain attention, as the library or we compute it."""
    if name not in AttentionInterface():
        return name in (None, "eager")
    function = AttentionInterface()[name]
    package = getattr(function, "func", function).__module__.partition(".")[0]
    return package == "vlm_ddp" or (package == "transformers" and name == "sdpa")


def unmistakable(name: str) -> str:
    """`transformers` looks for these words in a name, and would take it for one of its own."""
    return re.sub("sdpa|flash|flex", "fused", name)


def register(kernel: Kernel, own: str | None) -> str:
    """The `attn_implementation` for packed rows. `own` names someone's function, to be used."""
    function = partial(attend_with_own, own) if own else partial(attend, kernel)
    name = unmistakable(f"packed_{own or kernel.__name__}")
    name += "_of_your_own" if own else ""
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, rule_as_mask)
    return name


def asking_the_row(name: str) -> str:
    """The `attn_implementation` `name`, for padded sequences whose `row` may exchange keys."""

    def function(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **others: Any
    ) -> Any:
        row = others.pop("row", None)
        if row:
            key, value = row.keys_for(module, key, value)
        its_eager = sys.modules[type(module).__module__].__dict__.get("eager_attention_forward")
        plain = AttentionInterface().get_interface(name, its_eager)
        return plain(module, query, key, value, *args, **others)

    new_name = unmistakable(f"detaching_{name}")
    AttentionInterface.register(new_name, function)
    AttentionMaskInterface.register(new_name, AttentionMaskInterface()[name])
    return new_name


def give_a_mask(name: str) -> None:
    """A function that has registered no kind of mask gets none, and would attend to padding."""
    if name not in AttentionMaskInterface():
        AttentionMaskInterface.register(name, eager_mask)


def configs_of(part: nn.Module) -> list[Any]:
    """Each module reads the name of its attention function from its config."""
    configs = [getattr(module, "config", None) for module in part.modules()]
    distinct = {id(config): config for config in configs}
    return [config for config in distinct.values() if hasattr(config, "_attn_implementation")]
