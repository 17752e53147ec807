"""From captioned images to the latents and embeddings that a pipeline's training reads."""

from pathlib import Path
from typing import NamedTuple

from fastguide.data.cache import EncodedDataset, EncodingCache
from fastguide.data.samples import Source
from fastguide.data.split import Split
from fastguide.runtime.fingerprints import fingerprint
from fastguide.sampling.flow import Cond, map_cond
from fastguide.workflows.backbone import Backbone
from fastguide.workflows.placement import GIB

ENCODING_MEMORY = 3 * GIB  # for the activations of a batch of images or captions, by estimate


class Encoded(NamedTuple):
    training: EncodedDataset
    held_out: EncodedDataset
    negative: Cond


def encode(backbone: Backbone, source: Source, chosen: Split, negative_prompt: str, root: Path) -> Encoded:
    """Fills the cache in `root`. The text encoders are on the device only meanwhile."""
    text_key = fingerprint(
        *backbone.components("text_encoder", "tokenizer").values(),
        backbone.family.name,
        backbone.text_length,
        backbone.pipe.transformer.config.get("joint_attention_dim"),
    )
    cache = EncodingCache(root, fingerprint(backbone.pipe.vae, backbone.size), text_key, backbone.text_length)
    with backbone.turn_of("text_encoder", ENCODING_MEMORY):
        training, held_out = cache.fill(source, chosen, backbone)
        negative = cache.negative(negative_prompt, backbone)
    return Encoded(training, held_out, map_cond(lambda value: value.to(backbone.device), negative))
