"""Converts SmolLM2 from safetensors to a Q8_0 GGUF file: `python to_gguf.py FOLDER FILE`.

conda-forge's llama.cpp has no converter, and the usual one needs torch. This needs only the gguf package.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np


def add_sizes(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer, config, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(ids))]
    )
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_bytes())["chat_template"])


def read_tensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    index = json.loads(data[8:start])
    index.pop("__metadata__", None)
    for name, entry in index.items():
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}, and only BF16 weights can be converted")
        low, high = (start + offset for offset in entry["data_offsets"])
        # numpy has no bfloat16, which is the upper half of a float32.
        widened = np.frombuffer(data[low:high], "<u2").astype("<u4") << 16
        yield name, widened.view("<f4").reshape(entry["shape"])


def add_tensors(writer, config, folder):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    q8 = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in read_tensors(folder / "model.safetensors"):
        if heads := rotated.get(name.split(".")[-2]):
            # llama.cpp rotates adjacent pairs; the source stores two halves per head.
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        renamed = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 2:
            writer.add_tensor(renamed, gguf.quants.quantize(tensor, q8), raw_dtype=q8)
        else:
            writer.add_tensor(renamed, tensor)


def convert(folder, target):
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    add_sizes(writer, config)
    add_tokenizer(writer, config, folder)
    add_tensors(writer, config, folder)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), sys.argv[2])
