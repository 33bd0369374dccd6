"""Prepares a model that will only be run: it gets the kernels, and its weights are packed once for oneDNN."""

import collections
from typing import Any

import torch
from torch import nn

from train_entry.gc_settings import release_freed_memory
from train_entry.models.adaptations import Adaptations
from train_entry.models.kernels import products
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.kernels.projections import is_linear
from train_entry.models.language.decoder import can_pack_decoder
from train_entry.models.language.encoder_decoder import can_pack_encoder_decoder
from train_entry.models.lora.dora import is_dora
from train_entry.models.packed_bert.encoder import is_stock_bert


def prepare_for_inference(model: Any, adaptations: Adaptations, autocast_dtype: torch.dtype | None) -> None:
    """Changes a model that lies on its device, and is never again trained, saved or moved.

    A packed weight replaces the plain one, and so takes no more memory. But only a kernel can read it, so the models
    whose own code might are left unpacked. So is a head that shares its weight with the embeddings.
    """
    use_kernels(model, adaptations.fast_path)
    is_known = is_stock_bert(model) or can_pack_decoder(model) or can_pack_encoder_decoder(model)
    if not (is_known and adaptations.may_pack):
        return
    head = model.get_output_embeddings()
    uses = collections.Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    # peft's layers other than plain LoRA's read their base's weight.
    wrappers = [each for each in model.modules() if not is_linear(each) or is_dora(each)]
    read = {each.base_layer for each in wrappers if hasattr(each, "base_layer")}
    for name, module in model.named_modules():
        is_in_block = any(part.isdigit() for part in name.split(".")) and "lora_" not in name
        if (
            type(module) is nn.Linear
            and module not in read
            and (is_in_block or module is head)
            and uses[id(module.weight)] == 1
        ):
            module.weight = products.packed(module.weight, autocast_dtype or module.weight.dtype)
    plain = [weight for weight in model.parameters() if not weight.is_mkldnn]
    if len(plain) < len(uses):
        for weight in plain:  # as long as one is a part of the mapped file, all of that stays in memory
            if not weight.untyped_storage().resizable():
                weight.data = weight.data.clone()
        release_freed_memory()  # glibc would keep the plain weights' memory for the loader's threads alone
