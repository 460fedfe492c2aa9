"""Where the vision tower goes, what it needs there, and what the plan says of it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jaxinfer.images.limits import USUAL_MOST_IMAGES
from jaxinfer.models.vision.description import TowerDescription
from jaxinfer.ops.workspace import matmul_workspace_bytes
from jaxinfer.planner.problem import Problem
from jaxinfer.units import FLOAT32_BYTES, format_bytes

if TYPE_CHECKING:
    from jaxinfer.planner.layout import Layout
    from jaxinfer.planner.memory import Place

# The residual on its way in and out, its norm, and an update. Queries, keys, values and results are as many again.
_HIDDEN_COPIES = 4
# A gate's and an up projection's results, and their product.
_WIDE_COPIES = 3
_INSIST = f"--limit-mm-per-prompt {USUAL_MOST_IMAGES}"


def tower_places(problem: Problem) -> "tuple[Place, ...]":
    """The best first."""
    if problem.tower is None or problem.options.nnodes > 1:
        return ()
    return (0,) if problem.has_one_budget or problem.options.cpu_offload_gb == 0 else (0, "host")


def with_tower_if_free(layout: "Layout") -> "Layout":
    """The tower takes only the memory that a layout of the language model has to spare."""
    placed = (replace(layout, tower_place=place) for place in tower_places(layout.problem))
    return next((each for each in placed if takes_whole_tiles(each) and each.usage.fits), layout)


def least_step_tokens(problem: Problem) -> int:
    form = problem.tower.tower.format if problem.tower else None
    return form.most_tokens if form and form.is_seen_whole else 0


def takes_whole_tiles(layout: "Layout") -> bool:
    return layout.token_buckets[-1] >= least_step_tokens(layout.problem)


def held_image_tokens(layout: "Layout") -> int:
    """The most whose vectors wait on the host: a step's, and the tiles that reach past either end of it."""
    assert layout.tower
    return layout.token_buckets[-1] + 2 * layout.tower.tower.format.most_tokens


def tower_workspace_bytes(layout: "Layout", tower: TowerDescription) -> int:
    """On one device. Language steps run between its blocks, so it shares none with them."""
    on_host, devices, patches = layout.tower_place == "host", layout.tensor_parallel_size, tower.tower.most_patches
    backend, platform = (layout.problem.host_kernels, "cpu") if on_host else (layout.kernels, layout.platform)
    value_bytes = FLOAT32_BYTES if platform == "cpu" or layout.activation_type == "float32" else FLOAT32_BYTES // 2
    own_bytes = max(
        _WIDE_COPIES * value_bytes * rows * max(inputs, outputs)
        + matmul_workspace_bytes(backend, platform=platform, rows=rows, inputs=inputs, outputs=outputs)
        for rows, inputs, outputs in tower.products(devices)
    )
    if (attention := tower.attention(devices)) and (heads := tower.tower.heads):
        hidden_bytes = _HIDDEN_COPIES * value_bytes * patches * heads.queries().size
        return hidden_bytes + max(own_bytes, hidden_bytes + attention.workspace_bytes(backend, platform, patches, 1))
    return own_bytes


def most_images(layout: "Layout") -> int:
    return layout.problem.options.limit_mm_per_prompt or USUAL_MOST_IMAGES


def vision_json(layout: "Layout") -> dict[str, Any] | None:
    if (tower := layout.tower) is None:
        return None
    return {
        "place": "host" if layout.tower_place == "host" else "device",
        "weights_bytes": tower.weight_bytes(layout.tensor_parallel_size),
        "workspace_bytes": tower_workspace_bytes(layout, tower),
        "tile_tokens": tower.tower.format.most_tokens,
        "max_images": most_images(layout),
    }


def why_no_tower(layout: "Layout") -> str | None:
    """None if it is loaded, or if the model has none."""
    problem, model = layout.problem, layout.model
    if layout.tower or model.tower is None:
        return model.why_no_tower
    if problem.tower is None:
        return "this command takes no images; `serve` and `chat` do."
    if problem.options.nnodes > 1:
        return "it runs on one host only."
    insist = f"{_INSIST} makes room for it."
    if not takes_whole_tiles(layout):
        advice = "Raise --max-num-batched-tokens." if problem.options.max_num_batched_tokens else insist
        return f"a step is smaller than an image, which has {least_step_tokens(problem)} tokens. {advice}"
    placed = replace(layout, tower_place=0)
    size = model.tower.weight_bytes(layout.tensor_parallel_size) + tower_workspace_bytes(placed, model.tower)
    return f"its {format_bytes(size)} would cost context or speed. {insist}"


def vision_notes(layout: "Layout") -> Iterator[str]:
    if (tower := layout.tower) is None:
        if (why := why_no_tower(layout)) and not (layout.problem.job and layout.problem.tower is None):
            yield f"The vision tower is left out, so images are refused: {why}"
        return
    size = format_bytes(layout.tensor_parallel_size * tower.weight_bytes(layout.tensor_parallel_size))
    source = f", from {tower.checkpoint.name}" * (tower.checkpoint.name != layout.model.checkpoint.name)
    move = f" {_INSIST} makes room on the device." * (not layout.problem.options.insists_on_images)
    where = f" It is on the host, where an image takes much longer.{move}" * (layout.tower_place == "host")
    yield f"The vision tower ({size}{source}) reads images.{where} --language-model-only leaves it out."
    tokens, own = tower.tower.format.most_tokens, tower.tower.own_most_tokens
    if own and tokens < own and not layout.problem.options.image_max_tokens:
        yield f"An image is shrunk to {tokens} tokens at most. --image-max-tokens {own} is the model's own bound."


def vision_warnings(layout: "Layout") -> Iterator[str]:
    options, tower = layout.problem.options, layout.tower
    if options.insists_on_images and tower is None and layout.usage.fits:
        why = why_no_tower(layout) or "this model has no vision tower."
        yield f"The options for images change nothing, and images are refused: {why}"
    elif tower and (asked := options.image_max_tokens) and tower.tower.format.most_tokens > asked:
        yield f"--image-max-tokens is {asked}, and this model's images have {tower.tower.format.most_tokens} or more."
