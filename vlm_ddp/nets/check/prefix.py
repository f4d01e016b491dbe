"""What the check adds under --prefix detached and frozen."""

from vlm_ddp.nets import changes
from vlm_ddp.nets.changes import Change
from vlm_ddp.nets.check.gradients import Comparison, Result
from vlm_ddp.nets.check.sample import Sample
from vlm_ddp.parallel import sharding
from vlm_ddp.util.errors import UserError


def refuse_untrained_edit(comparison: Comparison) -> None:
    """A weight that acts only on the prefix, as one in `edit_features` does, would never train."""
    model = comparison.model
    assert model.prefix
    idle = [name for name in model.own_weights if not has_gradient(comparison.reference, name)]
    if not comparison.any_rank(bool(idle)):
        return
    mode = model.prefix.mode
    with changes.made([Change(model, "prefix", None)]):
        exact = comparison.run(comparison.plain)
    lost = [name for name in idle if has_gradient(exact, name)]
    if comparison.any_rank(bool(lost)):
        raise UserError(
            f"with --prefix {mode}, no gradient would reach what an edit has added: "
            f"{', '.join(lost)}. Leave the flag out"
        )


def has_gradient(result: Result, name: str) -> bool:
    return name in result.gradients and bool(sharding.local(result.gradients[name]).any())


def describe(mode: str, examples: Sample) -> str:
    """For the log. The first of the examples is the longest that has an image."""
    sequence = examples.chunk[0].sequences[0]
    if not sequence.before_question:
        return f"Prefix: {mode}, but no image comes before the longest example's question."
    tokens = f"{sequence.before_question:,} of the {len(sequence.ids):,} tokens"
    return f"Prefix: {mode}, which is {tokens} of the longest example."
