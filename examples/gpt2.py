"""GPT-2 in JAX, without dropout, read from the files that Hugging Face keeps for it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Int
from safetensors import SafetensorError
from safetensors.flax import load_file
from tokenizers import Tokenizer

# Other values in config.json describe variants that `GPT2` does not compute.
SUPPORTED_SETTINGS = {
    "activation_function": "gelu_new",
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The entries of config.json that matter here, with the values of those that it omits."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_inner: int | None = None
    n_head: int = 12
    n_layer: int = 12
    layer_norm_epsilon: float = 1e-5

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner = self.n_embd, self.n_inner or 4 * self.n_embd
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        layers = {f"h.{i}.{name}": block[name] for i in range(self.n_layer) for name in block}
        shapes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocab_size, width),
            "wpe.weight": (self.n_positions, width),
        }
        for name, shape in (layers | {"ln_f": (width,)}).items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
        return shapes


class GPT2(eqx.Module):
    """The weights are in float32, and `dtype` is what they are rounded to for matrix products."""

    weights: dict[str, Array]
    config: Config = eqx.field(static=True)
    dtype: DTypeLike = eqx.field(static=True)

    @property
    def embedding(self) -> Float[Array, "vocabulary width"]:
        """It is also the output layer's kernel, transposed."""
        return self.weights["wte.weight"]

    def features(self, tokens: Int[ArrayLike, "batch length"]) -> Float[Array, "batch length _"]:
        """The output layer's inputs. Those at each position predict the next token."""
        x = self.embedding[tokens]
        x += self.weights["wpe.weight"][: x.shape[1]]
        for i in range(self.config.n_layer):
            x += self._attend(f"h.{i}.attn", self._normalise(f"h.{i}.ln_1", x))
            hidden = self._dense(f"h.{i}.mlp.c_fc", self._normalise(f"h.{i}.ln_2", x))
            x += self._dense(f"h.{i}.mlp.c_proj", jax.nn.gelu(hidden, approximate=True))
        return self._normalise("ln_f", x)

    def _attend(self, name: str, x: Array) -> Array:
        heads = self._dense(f"{name}.c_attn", x).reshape(*x.shape[:2], 3, self.config.n_head, -1)
        query, key, value = jnp.unstack(heads.astype(self.dtype), axis=2)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return self._dense(f"{name}.c_proj", mixed.reshape(x.shape))

    def _dense(self, name: str, x: Array) -> Array:
        kernel = self.weights[f"{name}.weight"].astype(self.dtype)
        product = jnp.matmul(x.astype(self.dtype), kernel, preferred_element_type=jnp.float32)
        return product + self.weights[f"{name}.bias"]

    def _normalise(self, name: str, x: Array) -> Array:
        variance = x.var(-1, keepdims=True) + self.config.layer_norm_epsilon
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(variance)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def load(name: str, dtype: DTypeLike = jnp.float32) -> tuple[GPT2, Any]:
    """The model and its tokenizer, from a folder or else by its name on Hugging Face."""

    def folder_with(*patterns: str) -> Path:
        is_local = Path(name).is_dir()
        return Path(name if is_local else snapshot_download(name, allow_patterns=list(patterns)))

    try:
        # The configuration comes first, so that another kind of model is not downloaded whole.
        config = _read_config(folder_with("config.json"))
        folder = folder_with("tokenizer.json", "model*.safetensors")
        tokenizer = _read_tokenizer(folder, config)
        return GPT2(_read_weights(folder, config), config, dtype), tokenizer
    except (OSError, ValueError, SafetensorError) as error:
        source = "as a folder" if Path(name).is_dir() else "as a folder or from Hugging Face"
        raise ValueError(f"cannot load {name!r} {source}: {error}") from error


def _read_config(folder: Path) -> Config:
    given = json.loads((folder / "config.json").read_bytes())
    settings = SUPPORTED_SETTINGS | given
    for key, supported in ({"model_type": "gpt2"} | SUPPORTED_SETTINGS).items():
        if settings.get(key) != supported:
            raise ValueError(f"its {key} is {settings.get(key)!r}, and GPT-2's is {supported!r}")
    return Config(**{x.name: given[x.name] for x in dataclasses.fields(Config) if x.name in given})


def _read_tokenizer(folder: Path, config: Config) -> Any:
    # A saved tokenizer can keep a length to truncate to, which would drop most of a long text.
    settings = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer: Any = Tokenizer.from_str(
        json.dumps(settings | {"truncation": None, "padding": None})
    )
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    if (size := max(tokenizer.get_vocab().values()) + 1) > config.vocab_size:
        raise ValueError(f"its tokenizer has {size} tokens, and its embedding {config.vocab_size}")
    return tokenizer


def _read_weights(folder: Path, config: Config) -> dict[str, Array]:
    paths, shapes = list(folder.glob("model*.safetensors")), config.weight_shapes()
    if not paths:
        raise ValueError("it has no model.safetensors")
    saved = {
        key.removeprefix("transformer."): x for path in paths for key, x in load_file(path).items()
    }
    for key, shape in shapes.items():
        if key not in saved or saved[key].shape != shape:
            raise ValueError(f"it has no {key} of shape {shape}, which its config.json implies")
    return {key: saved[key].astype(jnp.float32) for key in shapes}
