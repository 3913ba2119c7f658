"""One forward pass of the decoder, inside one step of the cache."""

from typing import Any

import torch

from pagedkv import Step
from pagedkv.transformers._compile import variable
from pagedkv.transformers._encoder import CrossAttender
from pagedkv.transformers._engine import Engine
from pagedkv.transformers._errors import ModelChanged, Unservable
from pagedkv.transformers._layout import StateKey, has_plain_expansion
from pagedkv.transformers._masks import CausalMask


def _token_major(x: torch.Tensor) -> torch.Tensor:
    """[rows, heads, tokens, dim] as [rows * tokens, heads, dim]."""
    return x.squeeze(2) if x.shape[2] == 1 else x.transpose(1, 2).flatten(0, 1)


def _changed(what: str) -> ModelChanged:
    return ModelChanged(f"the model's {what} changed")


class StepAttender:
    """Receives the model's attention calls and recurrent states. The rows hold no padding."""

    def __init__(
        self,
        engine: Engine,
        step: Step,
        *,
        column: int,
        per_token: int,
        stepwise: int,
        is_kept: bool,
        causal: frozenset[str],
        cross: CrossAttender | None,
    ) -> None:
        self.is_kept = is_kept  # Whether its tokens become a prefix for others.
        self.column = variable(column)  # Where the first row begins, as stock's cache counts.
        self.per_token = per_token  # The length of the rows if each token needs a state, else 0.
        self.stepwise = stepwise  # The same, if recurrent layers must take them one by one.
        self._cross = cross
        self._causal = causal  # The types of the layers that ignore the step's two-way spans.
        self.last_update: tuple[torch.Tensor, torch.Tensor] | None = None
        self._layout, self._ranges, self._observer = engine.layout, engine.ranges, engine.observer
        self._step = step
        self._attended = 0
        self._written: list[tuple[int, torch.Tensor, torch.Tensor | None]] = []
        self._states: dict[StateKey, torch.Tensor] = {}

    def attend(
        self,
        module: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: Any,
        options: dict[str, Any],
    ) -> torch.Tensor:
        if options.get("dropout"):
            raise Unservable("the model is in training mode, and has attention dropout")
        rows, heads, tokens, dim = q.shape
        q, sinks = _token_major(q), options.get("s_aux")
        scale = options.get("scaling") or dim**-0.5
        scores: dict[str, Any] = {"scale": scale, "softcap": options.get("softcap")}
        if sinks is not None:
            scores["sink_logits"] = sinks.detach()
        if type(mask) is not CausalMask:
            if self._cross is None or (layer := self._layout.cross_layers.get(id(module))) is None:
                raise Unservable("its mask is not causal")
            return self._cross.attend(layer, q, k, v, mask, **scores).view(rows, tokens, heads, -1)
        index, attention_calls = self._attended, self._layout.attention_calls
        self._attended = index + 1
        call = attention_calls[index] if index < len(attention_calls) else None
        if (
            call is None
            or call.module is not module
            or call.mask.window != mask.window
            or call.mask.chunk != mask.chunk
        ):
            raise _changed("attention layers")
        keys = values = None
        if call.latent:
            q, keys, value_weight = self._absorb(module, q, v.shape[-1])
        elif call.shares is None:
            keys, values = _token_major(k), _token_major(v)
        if self._ranges is not None and keys is not None:
            self._written.append((index, keys, values))
        if self._observer is not None:
            self._observer(index, q, keys, values, scale)
        if self._causal and mask.layer_type in self._causal:
            scores["ignore_bidirectional"] = True
        out: torch.Tensor = self._step.attend(index, q, keys, values, **scores)
        if call.latent:
            out = torch.einsum("thr,hvr->thv", out, value_weight).contiguous()
        return out.view(rows, tokens, heads, -1)

    def _absorb(
        self, module: Any, q: torch.Tensor, value_dim: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Folds the matrix that expands latents to keys into the query, so that none is expanded.

        Returns that query, the latent keys, and the matrix that expands the output.
        """
        if self.last_update is None or not has_plain_expansion(module):
            raise _changed("kv_b_proj")
        weight = module.kv_b_proj.weight.unflatten(0, (q.shape[1], -1))
        unrotated = weight.shape[1] - value_dim
        folded = torch.einsum("thn,hnr->thr", q[..., :unrotated], weight[:, :unrotated])
        query = torch.cat([folded, q[..., unrotated:]], dim=-1)
        return query, _token_major(torch.cat(self.last_update, dim=-1)), weight[:, unrotated:]

    def state(self, key: StateKey) -> torch.Tensor:
        """The model may update the result in place."""
        if key not in self._states:
            self._states[key] = self._step.state(list(self._layout.states).index(key))
        return self._states[key]

    def extend_conv(self, key: StateKey, inputs: torch.Tensor) -> torch.Tensor:
        """Returns the remembered inputs of a convolution followed by the new ones."""
        before = self.state(key)
        width = before.shape[-1]
        joined = torch.cat([before, inputs], dim=-1)
        if self.per_token:
            self._states[key] = joined[..., 1:].unfold(-1, width, 1).movedim(-2, 1).flatten(0, 1)
        else:
            self._states[key] = joined[..., -width:]
        return joined

    def set_recurrent(
        self, key: StateKey, after: torch.Tensor | list[torch.Tensor]
    ) -> torch.Tensor:
        """Takes the state after the last token, or after each."""
        each = after if isinstance(after, list) else [after]
        self._states[key] = torch.stack(each, dim=1).flatten(0, 1) if self.per_token else each[-1]
        return each[-1]

    def finish(self, output: Any) -> None:
        if self._attended != len(self._layout.attention_calls):
            raise _changed("attention layers")
        if extra := output.keys() - self._layout.output_names:
            raise Unservable(f"it asks for `{min(extra)}`, which pagedkv does not collect")
        if self._ranges is not None:
            self._ranges.check(self._written)
        for index, (key, example) in enumerate(self._layout.states.items()):
            self._step.set_state(index, self._states[key].to(example.dtype))
        if self._cross is not None:
            self._cross.finish()
